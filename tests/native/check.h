// The least that a test program needs: a failed check throws, and main() says so.
#pragma once

#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <string>

#define CHECK(condition) ::check((condition), __FILE__, __LINE__, #condition)

inline void check(bool holds, const char* file, int line, const char* text) {
  if (!holds)
    throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + ": " + text);
}

inline void check_close(const char* what, double actual, double expected, double tolerance) {
  if (actual == expected || std::abs(actual - expected) <= tolerance) return;
  if (std::isnan(actual) && std::isnan(expected)) return;
  char message[200];
  snprintf(message, sizeof message, "%s is %.17g, not within %.3g of %.17g", what, actual,
           tolerance, expected);
  throw std::runtime_error(message);
}

template <class Test>
int run_test(Test test) {
  try {
    test();
    return 0;
  } catch (const std::exception& error) {
    fprintf(stderr, "FAILED: %s\n", error.what());
    return 1;
  }
}
