// The sanitized child process. It serves launches from standard input until that closes, and on a
// fault writes a report to standard error and exits. Every number is a 64-bit word.
//
//   request:  path length, path, groups[3], threads[3], schedule, seconds allowed,
//             view count, views, buffer count, the view that each buffer is bound to
//   view:     misalignment, run bytes, run count, run offsets, the runs
//   reply:    a mask of the views that the kernel may have written, then the runs of each
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <vector>

#include "access_checks.h"
#include "guarded_buffer.h"
#include "scheduler.h"

namespace {

using metal_sim::GuardedBuffer;

void receive(void* data, size_t bytes) {
  if (std::fread(data, 1, bytes, stdin) != bytes) std::_Exit(0);
}

uint64_t receive_word() {
  uint64_t word;
  receive(&word, sizeof word);
  return word;
}

void receive_view(std::deque<GuardedBuffer>& views) {
  const uint64_t misalignment = receive_word();
  const uint64_t run_bytes = receive_word();
  std::vector<uint64_t> offsets(receive_word());
  receive(offsets.data(), offsets.size() * sizeof(uint64_t));
  GuardedBuffer& view = views.emplace_back(std::move(offsets), run_bytes, misalignment);
  for (uint64_t offset : view.run_offsets()) receive(view.data() + offset, run_bytes);
}

void send_view(const GuardedBuffer& view) {
  for (uint64_t offset : view.run_offsets()) {
    std::fwrite(view.data() + offset, 1, view.run_bytes(), stdout);
  }
}

void serve_launch() {
  std::string library(receive_word(), '\0');
  receive(library.data(), library.size());
  uint32_t groups[3], threads[3];
  for (uint32_t& count : groups) count = receive_word();
  for (uint32_t& count : threads) count = receive_word();
  const auto schedule = static_cast<MetalSimSchedule>(receive_word());
  const unsigned seconds = receive_word();
  std::deque<GuardedBuffer> views;
  for (uint64_t left = receive_word(); left > 0; --left) receive_view(views);

  const uint32_t writable_buffers = metal_sim_writable_buffers(library.c_str());
  uint64_t writable_views = 0;
  std::vector<GuardedBuffer*> buffers;
  std::vector<void*> pointers;
  std::vector<uint64_t> lengths;
  for (uint64_t index = 0, count = receive_word(); index < count; ++index) {
    const uint64_t view = receive_word();
    if (index < 32 && (writable_buffers >> index & 1)) writable_views |= uint64_t{1} << view;
    buffers.push_back(&views[view]);
    pointers.push_back(views[view].data());
    lengths.push_back(views[view].extent());
  }
  const auto is_writable = [&](size_t view) { return view < 32 && (writable_views >> view & 1); };
  for (size_t view = 0; view < views.size(); ++view) {
    if (!is_writable(view)) views[view].forbid_writes();
  }

  metal_sim::watch_buffers(buffers);
  alarm(seconds);
  const char* fault = metal_sim_launch(library.c_str(), pointers.data(), lengths.data(),
                                       buffers.size(), groups, threads, schedule);
  alarm(0);
  if (fault) {
    std::fprintf(stderr, "%s\n", fault);
    std::_Exit(1);
  }

  std::fwrite(&writable_views, sizeof writable_views, 1, stdout);
  for (size_t view = 0; view < views.size(); ++view) {
    if (is_writable(view)) send_view(views[view]);
  }
  std::fflush(stdout);
}

}  // namespace

int main() {
  while (true) serve_launch();
}
