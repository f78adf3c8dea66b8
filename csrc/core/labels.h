// From a stored label to an index that is safe to use. No kernel indexes with anything else.
#pragma once

#include "core/dtype.h"

namespace voxloss {

// A label's code is its class, or one of these.
inline constexpr int32_t kIgnoredLabel = -1;
inline constexpr int32_t kBadLabel = -2;

// ignore_index in each type that labels are compared in, so that no comparison rounds or wraps.
struct LabelRule {
  int32_t classes = 0;
  bool ignores = false;
  bool ignores_int32 = false;
  int64_t ignore_index = 0;
  float ignore_float = kNaN<float>;
  double ignore_double = kNaN<double>;

  template <class Real>
  VOX_INLINE Real ignored_value() const {
    if constexpr (std::is_same_v<Real, float>) return ignore_float;
    if constexpr (std::is_same_v<Real, double>) return ignore_double;
  }
};

inline LabelRule label_rule(int32_t classes) { return LabelRule{classes}; }

inline LabelRule label_rule(int32_t classes, int64_t ignore_index) {
  const auto exactly = [ignore_index](auto real) {
    const bool exact = real < 0x1p63 && static_cast<int64_t>(real) == ignore_index;
    return exact ? real : kNaN<decltype(real)>;
  };
  return {classes,
          true,
          ignore_index == static_cast<int32_t>(ignore_index),
          ignore_index,
          exactly(static_cast<float>(ignore_index)),
          exactly(static_cast<double>(ignore_index))};
}

// Written without branches, so that loops over it vectorise.
template <class Stored>
VOX_INLINE int32_t label_code(Stored stored, const LabelRule& rule) {
  const auto value = widen(stored);
  using Value = std::remove_const_t<decltype(value)>;
  int32_t index;
  bool whole, ignored;
  if constexpr (std::is_floating_point_v<Value>) {
    index = static_cast<int32_t>(((value >= 0) & (value < Value(0x1p31))) ? value : Value{-1});
    whole = static_cast<Value>(index) == value;
    ignored = value == rule.ignored_value<Value>();
  } else if constexpr (sizeof(Value) == 8) {
    // By halves: neither GPUs nor the older vector units compare 64 bits at once.
    index = static_cast<int32_t>(value);
    const auto high = static_cast<int32_t>(value >> 32);
    whole = high == 0;
    ignored = rule.ignores & (std::is_signed_v<Value> | (rule.ignore_index >= 0)) &
              (index == static_cast<int32_t>(rule.ignore_index)) &
              (high == static_cast<int32_t>(rule.ignore_index >> 32));
  } else {
    index = value;
    whole = true;
    ignored = rule.ignores_int32 & (index == static_cast<int32_t>(rule.ignore_index));
  }
  const bool in_range = static_cast<uint32_t>(index) < static_cast<uint32_t>(rule.classes);
  return ignored ? kIgnoredLabel : (whole & in_range) ? index : kBadLabel;
}

VOX_INLINE int32_t label_code(uint32_t stored, const LabelRule& rule) {
  return label_code(int64_t{stored}, rule);
}

}  // namespace voxloss
