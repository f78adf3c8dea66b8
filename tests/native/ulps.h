// Holds exp, log and log1p to bounds in units in the last place, over the ranges of core/math.h.
#pragma once

#include <cstdint>
#include <limits>

#include "check.h"
#include "core/dtype.h"

namespace voxloss::test {

// Checks `function` at points that are evenly spread over the bit patterns from `from` to `to`,
// which have one sign, and at as many that are evenly spread over the values.
template <class Real, class Function, class Exact, class Bound>
void check_ulps(const char* name, Real from, Real to, Function function, Exact exact, Bound bound) {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  using Limits = std::numeric_limits<Real>;
  constexpr int kPoints = sizeof(Real) == 4 ? 200000 : 20000;
  const Bits first = bit_cast<Bits>(from), step = (bit_cast<Bits>(to) - first) / kPoints;
  double worst = 0;
  for (int i = 0; i <= kPoints; ++i) {
    for (const Real x :
         {bit_cast<Real>(Bits(first + i * step)), from + (to - from) * Real(i) / kPoints}) {
      // The reference has more digits than Real wherever long double is wider than double.
      const auto expected = exact(std::conditional_t<sizeof(Real) == 4, double, long double>{x});
      const Real actual = function(x);
      if (actual == expected) continue;
      const int exponent = greatest(std::ilogb(expected), Limits::min_exponent - 1);
      const auto ulps = static_cast<double>(
          std::ldexp(std::abs(actual - expected), Limits::digits - 1 - exponent));
      worst = greatest(worst, ulps);
      if (ulps <= bound(x)) continue;
      char message[100];
      snprintf(message, sizeof message, "%s(%a) is %.2f ulps off", name, double{x}, ulps);
      throw std::runtime_error(message);
    }
  }
  printf("%-5s from %g to %g: %.2f ulps\n", name, double{from}, double{to}, worst);
}

struct UlpBounds {
  double exp, exp_per_unit, log, log1p;
};

template <class Real, class Exp, class Log, class Log1p>
void check_functions(Exp exp, Log log, Log1p log1p, UlpBounds bounds) {
  using Limits = std::numeric_limits<Real>;
  const Real last_normal = std::log(Limits::min()) + 1, zero = 0, tiny = Limits::denorm_min();
  for (const Real end : {Real{-1}, last_normal}) {
    check_ulps(
        "exp", -zero, end, exp, [](auto x) { return std::exp(x); },
        [&](Real x) { return bounds.exp - bounds.exp_per_unit * x; });
  }
  const auto check_log = [&](Real from, Real to) {
    check_ulps(
        "log", from, to, log, [](auto x) { return std::log(x); }, [&](Real) { return bounds.log; });
  };
  check_log(tiny, 0x1p32);
  check_log(0.25, 4);
  for (const Real end : {Real{4}, Real{0x1p32}, Limits::epsilon() - 1}) {
    check_ulps(
        "log1p", end < 0 ? -zero : zero, end, log1p, [](auto x) { return std::log1p(x); },
        [&](Real) { return bounds.log1p; });
  }

  CHECK(exp(zero) == 1 && exp(-zero) == 1 && log(Real{1}) == 0 && log1p(zero) == 0);
  CHECK(exp(-kInfinity<Real>) == 0 && exp(Limits::lowest()) == 0 && log(zero) == -kInfinity<Real>);
  for (Real x = last_normal; x > last_normal - 50; x -= Real{0.01}) {
    CHECK(exp(x) >= 0 && exp(x) < 3 * Limits::min());
  }
  for (const Real nan : {kNaN<Real>, -kNaN<Real>}) {
    CHECK(std::isnan(exp(nan)) && std::isnan(log(nan)) && std::isnan(log1p(nan)));
  }
}

}  // namespace voxloss::test
