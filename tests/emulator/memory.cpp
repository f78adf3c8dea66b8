// Checks on every access: bounds and alignment, and for shared memory also reads of what was never
// written and races. A race is found from the accesses' history, whatever order the threads ran in.
#include <cstring>
#include <vector>

#include "emulator.h"

namespace voxloss::emulator {
namespace {

using cuda::kPackBytes;

struct Grant {
  uintptr_t begin, end;
  bool writable;
};
std::vector<Grant> grants;

// The history of two bytes. A phase lasts from one barrier to the next, and none is ever reused.
struct Cell {
  uint64_t written_in = 0, read_in = 0;
  int16_t writer = 0, reader = 0;
  bool arriving = false;
};
constexpr int kCellBytes = 2;
constexpr int16_t kSeveral = -1;  // Readers, or writers that are all atomic.

std::vector<Cell> cells;
std::vector<char> contents;
size_t shared_bytes = 0;
uint64_t phase = 0, first_phase = 0;

struct Copy {
  int offset;
  const void* source;
};
std::vector<std::vector<Copy>> copies;  // By thread.

void record(Cell& cell, int offset, Access access) {
  const auto self = static_cast<int16_t>(place.thread);
  const bool written = cell.written_in >= first_phase;
  if (written && cell.arriving)
    report("shared byte %d is used before its copy has finished", offset);
  if (!written && access != Access::kWrite) report("shared byte %d is read uninitialised", offset);
  const int16_t writer = access == Access::kAtomic ? kSeveral : self;
  if (cell.written_in == phase && cell.writer != writer) {
    report("race on shared byte %d: thread %d has written it since the last barrier", offset,
           cell.writer);
  }
  if (access == Access::kRead) {
    cell.reader = cell.read_in == phase && cell.reader != self ? kSeveral : self;
    cell.read_in = phase;
    return;
  }
  if (cell.read_in == phase && cell.reader != self) {
    report("race on shared byte %d: another thread has read it since the last barrier", offset);
  }
  cell.written_in = phase;
  cell.writer = writer;
  cell.arriving = false;
}

}  // namespace

void grant(const void* start, size_t bytes, bool writable) {
  const auto begin = reinterpret_cast<uintptr_t>(start);
  if (start != nullptr) grants.push_back({begin, begin + bytes, writable});
}

void revoke_all() { grants.clear(); }

void check_global(const void* address, size_t bytes, size_t alignment, Access access) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  const char* verb = access == Access::kRead ? "load" : "store";
  if ((begin & (alignment - 1)) != 0) report("misaligned %zu-byte %s at %p", bytes, verb, address);
  for (const Grant& grant : grants) {
    if (begin < grant.begin || begin + bytes > grant.end) continue;
    if (grant.writable || access == Access::kRead) return;
  }
  report("out-of-bounds %zu-byte %s at %p", bytes, verb, address);
}

void open_shared(size_t bytes) {
  shared_bytes = bytes;
  if (contents.size() < bytes) {
    contents.resize(bytes);
    cells.resize(bytes / kCellBytes);
  }
  if (copies.size() < static_cast<size_t>(place.threads)) copies.resize(place.threads);
  for (auto& pending : copies) pending.clear();
  first_phase = ++phase;
}

void order_shared() { ++phase; }

void* shared(cuda::SharedRegion region, int byte, int bytes, Access access) {
  const int offset = region.offset + byte;
  if (byte < 0 || byte + bytes > region.bytes ||
      static_cast<size_t>(offset + bytes) > shared_bytes) {
    report("out-of-bounds shared access at byte %d of an array of %d", byte, region.bytes);
  }
  if (offset % (bytes < kPackBytes ? bytes : kPackBytes) != 0 || bytes % kCellBytes != 0) {
    report("misaligned %d-byte access at shared byte %d", bytes, offset);
  }
  for (int at = offset; at < offset + bytes; at += kCellBytes) {
    record(cells[at / kCellBytes], at, access);
  }
  return &contents[offset];
}

void start_copy(cuda::SharedRegion region, int byte, const void* source) {
  check_global(source, kPackBytes, kPackBytes, Access::kRead);
  shared(region, byte, kPackBytes, Access::kWrite);
  const int offset = region.offset + byte;
  for (int at = 0; at < kPackBytes; at += kCellBytes) {
    cells[(offset + at) / kCellBytes].arriving = true;
  }
  copies[place.thread].push_back({offset, source});
}

void finish_copies() {
  for (const Copy& copy : copies[place.thread]) {
    memcpy(&contents[copy.offset], copy.source, kPackBytes);
    for (int at = 0; at < kPackBytes; at += kCellBytes) {
      Cell& cell = cells[(copy.offset + at) / kCellBytes];
      cell.arriving = false;
      cell.written_in = phase;
    }
  }
  copies[place.thread].clear();
}

}  // namespace voxloss::emulator
