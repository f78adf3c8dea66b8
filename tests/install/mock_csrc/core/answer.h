// These sources have the layout of the real ones, and compile in a second.
#pragma once

constexpr int kAnswer = 42;

int kernel_answer();
