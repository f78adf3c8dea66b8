// The 16-bit floats: every value, and both sides of every rounding boundary.
#include "check.h"
#include "core/dtype.h"

namespace voxloss {
namespace {

template <class T, int kMantissaBits>
void test_format() {
  constexpr uint16_t kSign = 0x8000, kInfinite = 0x7fff >> kMantissaBits << kMantissaBits;
  constexpr int kBias = kInfinite >> (kMantissaBits + 1);
  // By the definition. For kInfinite, the value that the next binade would start with.
  const auto value_of = [](int bits) {
    const int exponent = bits >> kMantissaBits, mantissa = bits & ((1 << kMantissaBits) - 1);
    return std::ldexp(mantissa + (exponent > 0 ? 1 << kMantissaBits : 0),
                      greatest(exponent, 1) - kBias - kMantissaBits);
  };
  const auto narrows_to = [](float value, int bits) {
    return narrow<T>(value).bits == bits && narrow<T>(-value).bits == (bits | kSign);
  };
  for (uint16_t bits = 0; bits < kInfinite; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    CHECK(bit_cast<uint32_t>(widen(T{bits})) == bit_cast<uint32_t>(value));
    CHECK(bit_cast<uint32_t>(widen(T{uint16_t(bits | kSign)})) == bit_cast<uint32_t>(-value));
    CHECK(narrows_to(value, bits));
    const auto middle = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    CHECK(narrows_to(std::nextafter(middle, 0.0f), bits));
    CHECK(narrows_to(middle, bits + bits % 2));
    CHECK(narrows_to(std::nextafter(middle, kInfinity<float>), bits + 1));
  }
  CHECK(widen(T{kInfinite}) == kInfinity<float> &&
        widen(T{kInfinite | kSign}) == -kInfinity<float>);
  CHECK(narrows_to(kInfinity<float>, kInfinite) && narrows_to(0x1.fffffep127f, kInfinite));
  for (uint16_t bits = kInfinite + 1; bits < kSign; ++bits) CHECK(std::isnan(widen(T{bits})));
  for (const uint32_t nan : {0x7f800001u, 0x7fc00000u, 0x7fffffffu, 0xff800001u, 0xffffffffu}) {
    CHECK(std::isnan(widen(narrow<T>(bit_cast<float>(nan)))));
  }
}

}  // namespace
}  // namespace voxloss

int main() {
  return run_test([] {
    voxloss::test_format<voxloss::Float16, 10>();
    voxloss::test_format<voxloss::BFloat16, 7>();
  });
}
