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

// Room for kCount values of any dtype. Words that a dtype does not need cost no registers.
template <int kCount>
struct Raw {
  uint32_t words[2 * kCount];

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

// Out of line, since it divides, and only cropped or partly broadcast operands need it.
inline VOX_COLD int64_t scattered_offset(const Operand& operand, int64_t voxel) {
  return operand.voxel_offset(voxel);
}

VOX_DEVICE int64_t voxel_offset(const Operand& operand, int64_t voxel) {
  return operand.rank == 1 ? voxel * operand.strides[0] : scattered_offset(operand, voxel);
}

VOX_DEVICE int64_t row_offset(const Operand& operand, int64_t sample, int64_t cls = 0) {
  return sample * operand.sample_stride + cls * operand.class_stride;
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
    return raw.template at_byte<T>(index * sizeof(T));
  }

  // `start` is the address of the thread's first voxel. Only for a thread that has(0).
  template <class T>
  VOX_DEVICE void read(const T* start, Raw<kCount>& raw) const {
    constexpr int kWords = kCount * sizeof(T) / 4;
    if constexpr (kWords == 0) {
      raw.words[0] = load(reinterpret_cast<const Bits<kCount * sizeof(T)>*>(start));
    } else {
      const auto pack = load(reinterpret_cast<const Pack<uint32_t, kWords>*>(start));
      VOX_UNROLL
      for (int i = 0; i < kWords; ++i) raw.words[i] = pack[i];
    }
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
    if (!live) return raw;
    visit_size(operand.dtype,
               [&](auto tag) { read(operand.at<typename decltype(tag)::Type>(row + first), raw); });
    return raw;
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
      raw.set_single(i, has(i) ? load(start + i * kStep * stride) : T{});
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
    int64_t offsets[kCount];
    VOX_UNROLL
    for (int i = 0; i < kCount; ++i) offsets[i] = row + voxel_offset(operand, first + i * kStep);
    Raw<kCount> raw{};
    visit_size(operand.dtype, [&](auto tag) {
      VOX_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (has(i)) raw.set_single(i, load(operand.at<typename decltype(tag)::Type>(offsets[i])));
      }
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
  return problem.voxels % count == 0 && packs(problem.input) && packs(problem.target) &&
         packs(problem.output);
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

// Missing voxels come out as ignored.
template <class Lanes>
VOX_DEVICE void decode_labels(const Lanes& lanes, DType dtype, const Raw<Lanes::kCount>& raw,
                              const LabelRule& rule, int32_t (&codes)[Lanes::kCount]) {
  visit(dtype, [&](auto tag) {
    using Stored = typename decltype(tag)::Type;
    VOX_UNROLL
    for (int i = 0; i < Lanes::kCount; ++i) {
      codes[i] = label_code(Lanes::template get<Stored>(raw, i), rule);
    }
  });
  VOX_UNROLL
  for (int i = 0; i < Lanes::kCount; ++i) codes[i] = lanes.has(i) ? codes[i] : kIgnoredLabel;
}

// One row of an optional weight. If it is absent or the same along the row, tiles read nothing.
template <class Real, class Lanes>
class Factor {
 public:
  VOX_DEVICE Factor(const Operand& operand, int64_t sample, int64_t cls = 0)
      : operand_(operand), row_(row_offset(operand, sample, cls)) {
    if (operand.present() && operand.uniform()) constant_ = read_or_one<Real>(operand, row_);
  }

  VOX_DEVICE Raw<Lanes::kCount> fetch(const Lanes& lanes) const {
    return varies() ? lanes.fetch(operand_, row_) : Raw<Lanes::kCount>{};
  }

  VOX_DEVICE void decode(const Raw<Lanes::kCount>& raw, Real (&values)[Lanes::kCount]) const {
    if (varies()) return decode_values<Lanes>(operand_.dtype, raw, values);
    VOX_UNROLL
    for (int i = 0; i < Lanes::kCount; ++i) values[i] = constant_;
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
