// Which voxels of a tile a thread holds, and how it moves them to and from global memory.
//
// Reading has two steps. A load only fills registers with raw words, so that a thread can have all
// its loads in flight before it waits for any. Decoding then switches on the dtype at run time.
#pragma once

#include <initializer_list>

#include "core/problem.h"
#include "cuda/shared.h"

namespace voxloss::cuda {

template <int kBytes>
using Bits = std::conditional_t<
    kBytes == 1, uint8_t,
    std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;

// Calls visitor(Tag<B>{}) for the unsigned B of the dtype's size.
template <class Visitor>
VOX_DEVICE void visit_size(DType dtype, Visitor&& visitor) {
  switch (size_of(dtype)) {
    case 1: return visitor(Tag<uint8_t>{});
    case 2: return visitor(Tag<uint16_t>{});
    case 4: return visitor(Tag<uint32_t>{});
    default: return visitor(Tag<uint64_t>{});
  }
}

// In place of an input's type: float32, float16 or bfloat16, told apart at run time. Where that
// costs a kernel nothing but a branch per tile, it saves compiling it three times.
struct AnyFloat {};

// Calls visitor(Tag<T>{}), for AnyFloat with the dtype's T.
template <class T, class Visitor>
VOX_DEVICE void visit_input(DType dtype, Visitor&& visitor) {
  if constexpr (std::is_same_v<T, AnyFloat>) {
    if (dtype == DType::kFloat32) return visitor(Tag<float>{});
    if (dtype == DType::kBFloat16) return visitor(Tag<BFloat16>{});
    visitor(Tag<Float16>{});
  } else {
    visitor(Tag<T>{});
  }
}

// The same for code that only moves bits.
template <class T, class Visitor>
VOX_DEVICE void visit_input_size(DType dtype, Visitor&& visitor) {
  if constexpr (std::is_same_v<T, AnyFloat>) {
    dtype == DType::kFloat32 ? visitor(Tag<uint32_t>{}) : visitor(Tag<uint16_t>{});
  } else {
    visitor(Tag<Bits<sizeof(T)>>{});
  }
}

// Room for kCount values of any dtype. Words that a dtype does not need cost no registers.
template <int kCount>
struct Raw {
  uint32_t words[2 * kCount + 4];

  VOX_DEVICE void fill(uint32_t low, uint32_t high) {
    VOX_UNROLL
    for (int i = 0; i < 2 * kCount + 4; ++i) words[i] = i % 2 == 0 ? low : high;
  }

  template <class T>
  VOX_DEVICE T at_byte(int byte) const {
    if constexpr (sizeof(T) == 8) {
      return bit_cast<T>(words[byte / 4] | uint64_t{words[byte / 4 + 1]} << 32);
    } else {
      return bit_cast<T>(static_cast<Bits<sizeof(T)>>(words[byte / 4] >> (byte % 4 * 8)));
    }
  }

  // Values that are loaded one by one take two words each, so that none has to wait for another.
  template <class T>
  VOX_DEVICE T single(int index) const {
    return at_byte<T>(8 * index);
  }

  template <class T>
  VOX_DEVICE void set_single(int index, T value) {
    const auto bits = bit_cast<Bits<sizeof(T)>>(value);
    words[2 * index] = static_cast<uint32_t>(bits);
    if constexpr (sizeof(T) == 8) words[2 * index + 1] = static_cast<uint32_t>(bits >> 32);
  }
};

VOX_DEVICE int64_t row_offset(const Operand& operand, int64_t sample, int64_t cls = 0) {
  return sample * operand.sample_stride + cls * operand.class_stride;
}

VOX_DEVICE char* address_of(const Operand& operand, int64_t offset) {
  return operand.at<char>(offset * size_of(operand.dtype));
}

// Out of line, since it divides, and only cropped or partly broadcast operands need it.
inline VOX_COLD uint64_t load_scattered(const Operand& operand, int64_t row, int64_t voxel) {
  const char* address = address_of(operand, row + operand.voxel_offset(voxel));
  uint64_t bits = 0;
  visit_size(operand.dtype, [&](auto tag) {
    bits = load(reinterpret_cast<const typename decltype(tag)::Type*>(address));
  });
  return bits;
}

// Operand::read_or_one, out of line, for values that are read once in a while.
template <class Real>
VOX_COLD Real read_or_one(const Operand& operand, int64_t offset) {
  return operand.read_or_one<Real>(offset);
}

// kCount neighbouring voxels, moved with the widest instructions. See packable() for when.
template <int kVoxels>
struct Packed {
  static constexpr int kCount = kVoxels;
  static constexpr int kStep = 1;

  int64_t first;
  bool live;

  // A thread's first voxel within its tile.
  VOX_DEVICE static int place(int lane) { return lane * kCount; }

  VOX_DEVICE Packed(int64_t tile_start, int lane, int64_t voxels)
      : first(tile_start + place(lane)), live(first < voxels) {}

  VOX_DEVICE bool has(int) const { return live; }

  template <class T>
  VOX_DEVICE static T get(const Raw<kCount>& raw, int index) {
    return raw.template at_byte<T>(4 * first_word(kCount * sizeof(T)) + index * sizeof(T));
  }

  // `start` is the address of the thread's first voxel. Only for a thread that has(0).
  template <class T>
  VOX_DEVICE void read(const T* start, Raw<kCount>& raw) const {
    constexpr int kBytes = kCount * sizeof(T);
    read_bytes<kBytes>(start, raw, first_word(kBytes));
  }

  template <class T>
  VOX_DEVICE void write(T* start, const RealFor<T> (&values)[kCount]) const {
    if constexpr (sizeof(T) == 2) {
      Pack<uint32_t, kCount / 2> pack;
      VOX_UNROLL
      for (int i = 0; i < kCount / 2; ++i) {
        pack[i] = narrow_pair(Tag<T>{}, values[2 * i], values[2 * i + 1]);
      }
      store(reinterpret_cast<decltype(pack)*>(start), pack);
    } else {
      Pack<T, kCount> pack;
      VOX_UNROLL
      for (int i = 0; i < kCount; ++i) pack[i] = values[i];
      store(reinterpret_cast<decltype(pack)*>(start), pack);
    }
  }

  // From the row of `operand` that starts at element `row`. Missing voxels read as 0.
  VOX_DEVICE Raw<kCount> fetch(const Operand& operand, int64_t row) const {
    Raw<kCount> raw{};
    const char* start = address_of(operand, row + first);
    const int bytes = live ? kCount * size_of(operand.dtype) : 0;
    if (kCount <= 2 && bytes == 2) read_bytes<2>(start, raw, first_word(2));
    if (kCount <= 4 && bytes == 4) read_bytes<4>(start, raw, first_word(4));
    if (bytes == 8) read_bytes<8>(start, raw, first_word(8));
    VOX_UNROLL
    for (int at = 0; at < 8 * kCount; at += kPackBytes) {
      if (bytes >= at + kPackBytes) read_bytes<kPackBytes>(start + at, raw, at / 4);
    }
    return raw;
  }

 private:
  // Each width of load has registers of its own. If they shared some, the compiler would copy
  // between them, and a copy waits for its load.
  VOX_DEVICE static constexpr int first_word(int bytes) {
    return bytes >= kPackBytes ? 0 : 2 * kCount + (bytes == 8 ? 0 : bytes == 4 ? 2 : 3);
  }

  template <int kBytes>
  VOX_DEVICE static void read_bytes(const void* start, Raw<kCount>& raw, int word) {
    if constexpr (kBytes == 2) {
      raw.words[word] = load(static_cast<const uint16_t*>(start));
    } else {
      const auto pack = load(static_cast<const Pack<uint32_t, kBytes / 4>*>(start));
      VOX_UNROLL
      for (int i = 0; i < kBytes / 4; ++i) raw.words[word + i] = pack[i];
    }
  }
};

// kCount voxels a warp's width apart, moved one by one. A warp's accesses still coalesce, whatever
// the alignment, and fetch() takes any strides.
template <int kVoxels>
struct Loose {
  static constexpr int kCount = kVoxels;
  static constexpr int kStep = kWarpSize;

  int64_t first;
  int room;  // Voxels from `first` to the row's end, as far as it matters.

  VOX_DEVICE static int place(int lane) {
    return (lane & -kWarpSize) * kCount + (lane & (kWarpSize - 1));
  }

  VOX_DEVICE Loose(int64_t tile_start, int lane, int64_t voxels)
      : first(tile_start + place(lane)),
        room(static_cast<int>(least<int64_t>(voxels - first, kCount * kStep))) {}

  VOX_DEVICE bool has(int index) const { return index * kStep < room; }

  template <class T>
  VOX_DEVICE static T get(const Raw<kCount>& raw, int index) {
    return raw.template single<T>(index);
  }

  template <class T>
  VOX_DEVICE void read(const T* start, Raw<kCount>& raw, int64_t stride = 1) const {
    VOX_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (has(i)) raw.set_single(i, load(start));
      start += kStep * stride;
    }
  }

  template <class T>
  VOX_DEVICE void write(T* start, const RealFor<T> (&values)[kCount]) const {
    VOX_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (has(i)) store(start + i * kStep, narrow<T>(values[i]));
    }
  }

  VOX_DEVICE Raw<kCount> fetch(const Operand& operand, int64_t row) const {
    Raw<kCount> raw{};
    if (operand.rank > 1) {
      VOX_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (has(i)) raw.set_single(i, load_scattered(operand, row, first + i * kStep));
      }
      return raw;
    }
    const char* start = address_of(operand, row + first * operand.strides[0]);
    visit_size(operand.dtype, [&](auto tag) {
      read(reinterpret_cast<const typename decltype(tag)::Type*>(start), raw, operand.strides[0]);
    });
    return raw;
  }
};

// Whether every row of `operand` starts on a multiple of `bytes`.
inline bool rows_aligned(const Operand& operand, int64_t samples, int64_t classes, int64_t bytes) {
  const int64_t size = size_of(operand.dtype);
  return reinterpret_cast<uintptr_t>(operand.data) % bytes == 0 &&
         (samples == 1 || operand.sample_stride * size % bytes == 0) &&
         (classes == 1 || operand.class_stride * size % bytes == 0);
}

// Whether Packed<count> can move all the problem's operands. Weights that are the same along a row
// are read once instead (see Factor).
inline bool packable(const Problem& problem, int count) {
  const auto packs = [&](const Operand& operand) {
    const int bytes = least(count * size_of(operand.dtype), kPackBytes);
    return !operand.present() ||
           (operand.planar() && rows_aligned(operand, problem.samples, problem.classes, bytes));
  };
  for (const Operand* factor :
       {&problem.voxel_weight, &problem.weight, &problem.pos_weight, &problem.upstream}) {
    if (!factor->uniform() && !packs(*factor)) return false;
  }
  return problem.voxels % count == 0 &&

         packs(problem.input) && packs(problem.target) && packs(problem.output);
}

// Whether a weight is absent, the same along rows, or planar in the computing type.
inline bool is_plain(const Operand& factor, const Problem& problem) {
  const DType real = problem.is_double() ? DType::kFloat64 : DType::kFloat32;
  return !factor.present() || factor.uniform() || (factor.planar() && factor.dtype == real);
}

template <class Lanes, class Real>
VOX_DEVICE void decode_values(DType dtype, const Raw<Lanes::kCount>& raw,
                              Real (&values)[Lanes::kCount]) {
  visit(dtype, [&](auto tag) {
    using Stored = typename decltype(tag)::Type;
    VOX_UNROLL
    for (int i = 0; i < Lanes::kCount; ++i) {
      values[i] = static_cast<Real>(widen(Lanes::template get<Stored>(raw, i)));
    }
  });
}

template <class T, class Lanes>
VOX_DEVICE void decode_input(DType dtype, const Raw<Lanes::kCount>& raw,
                             RealFor<T> (&values)[Lanes::kCount]) {
  visit_input<T>(dtype, [&](auto tag) {
    VOX_UNROLL
    for (int i = 0; i < Lanes::kCount; ++i)
      values[i] = widen(Lanes::template get<typename decltype(tag)::Type>(raw, i));
  });
}

// Raw values of an input that all decode to -inf, however they are laid out.
template <class T, int kCount>
VOX_DEVICE Raw<kCount> raw_minus_infinity(DType dtype) {
  Raw<kCount> raw;
  visit_input<T>(dtype, [&](auto tag) {
    using Stored = typename decltype(tag)::Type;
    constexpr uint32_t kWord = std::is_same_v<Stored, double>    ? 0xfff00000
                               : std::is_same_v<Stored, float>   ? 0xff800000
                               : std::is_same_v<Stored, Float16> ? 0xfc00fc00
                                                                 : 0xff80ff80;
    raw.fill(sizeof(Stored) == 8 ? 0 : kWord, kWord);
  });
  return raw;
}

// Missing voxels come out as ignored. Types that widen exactly to int32 or float share one copy of
// the checks, which halves the size of this code.
template <class Lanes>
VOX_DEVICE void decode_labels(const Lanes& lanes, DType dtype, const Raw<Lanes::kCount>& raw,
                              const LabelRule& rule, int32_t (&codes)[Lanes::kCount]) {
  const auto for_each_voxel = [](auto visitor) {
    VOX_UNROLL
    for (int i = 0; i < Lanes::kCount; ++i) visitor(i);
  };
  visit(dtype, [&](auto tag) {
    using Stored = typename decltype(tag)::Type;
    for_each_voxel([&](int i) {
      const auto value = widen(Lanes::template get<Stored>(raw, i));
      if constexpr (sizeof(Stored) == 8 || std::is_same_v<Stored, uint32_t>) {
        codes[i] = label_code(value, rule);
      } else {
        codes[i] = bit_cast<int32_t>(+value);
      }
    });
  });
  if (size_of(dtype) < 8 && is_floating(dtype)) {
    for_each_voxel([&](int i) { codes[i] = label_code(bit_cast<float>(codes[i]), rule); });
  } else if (size_of(dtype) < 8 && dtype != DType::kUInt32) {
    for_each_voxel([&](int i) { codes[i] = label_code(codes[i], rule); });
  }
  for_each_voxel([&](int i) { codes[i] = lanes.has(i) ? codes[i] : kIgnoredLabel; });
}

// One row of an optional weight. If it is absent or the same along the row, tiles read nothing.
// With kAnyDType false, the launcher must have checked is_plain().
template <class Real, class Lanes, bool kAnyDType = true>
class Factor {
 public:
  VOX_DEVICE Factor(const Operand& operand, int64_t sample, int64_t cls = 0)
      : operand_(operand), row_(row_offset(operand, sample, cls)) {
    if (operand.present() && operand.uniform()) constant_ = read_or_one<Real>(operand, row_);
  }

  VOX_DEVICE Raw<Lanes::kCount> fetch(const Lanes& lanes) const {
    Raw<Lanes::kCount> raw{};
    if (!varies()) return raw;
    if constexpr (kAnyDType) return lanes.fetch(operand_, row_);
    if (lanes.has(0)) lanes.read(operand_.at<const Real>(row_ + lanes.first), raw);
    return raw;
  }

  VOX_DEVICE void decode(const Raw<Lanes::kCount>& raw, Real (&values)[Lanes::kCount]) const {
    if (kAnyDType && varies()) return decode_values<Lanes>(operand_.dtype, raw, values);
    VOX_UNROLL
    for (int i = 0; i < Lanes::kCount; ++i) {
      values[i] = varies() ? Lanes::template get<Real>(raw, i) : constant_;
    }
  }

  VOX_DEVICE void read(const Lanes& lanes, Real (&values)[Lanes::kCount]) const {
    decode(fetch(lanes), values);
  }

 private:
  VOX_DEVICE bool varies() const { return operand_.present() && !operand_.uniform(); }

  const Operand& operand_;
  int64_t row_;
  Real constant_ = 1;
};

}  // namespace voxloss::cuda
