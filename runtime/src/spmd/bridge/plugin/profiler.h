// A profiler for the devices that records nothing, so that a trace holds the host's events alone.
//
// torch_xla calls a plugin's profiler whether or not there is one, and would crash in start_trace().
#pragma once

#include <cstddef>
#include <cstdint>

namespace profiler {

struct Collecting {
  size_t bytes;
  void* profiler;
  uint8_t* data;
  size_t data_bytes;
};

// Each function returns its error, and none has any.
inline void* DoNothing(void*) { return nullptr; }

inline void* Collect(void* record) {
  static_cast<Collecting*>(record)->data_bytes = 0;
  return nullptr;
}

struct Functions {
  size_t bytes = sizeof(Functions);
  void* unused = nullptr;
  void* (*about_errors[3])(void*) = {DoNothing, DoNothing, DoNothing};
  void* (*create)(void*) = DoNothing;
  void* (*destroy)(void*) = DoNothing;
  void* (*start)(void*) = DoNothing;
  void* (*stop)(void*) = DoNothing;
  void* (*collect)(void*) = Collect;
};

inline Functions functions;

struct Extension {
  size_t bytes = sizeof(Extension);
  int type = 1;  // PJRT's number for a profiler.
  void* next = nullptr;
  Functions* table = &functions;
  int64_t trace_context = 0;
};

inline Extension extension;

}  // namespace profiler
