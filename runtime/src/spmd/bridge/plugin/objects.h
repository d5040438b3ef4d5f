// What PJRT's opaque handles are in this plugin.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "abi.h"

using Numbers = std::vector<int64_t>;

struct Error {
  ErrorCode code;
  std::string text;
};

// Every call finishes before it returns, so an event has always happened.
struct Event {};

// It also stands for its own description, and for its one memory.
struct Device {
  Device* self = this;
  int id, process;
  int index = -1;  // Among this host's devices.
  std::string kind;
  Numbers coords;
  std::list<std::string> attribute_names;
  std::vector<Attribute> attributes;
};

// The sidecar holds the executable, under this number.
struct Program {
  int64_t number, outputs;
  std::string optimized_code;
};

// `bytes` are in row-major order.
struct Buffer {
  Buffer(Device* device, int type, Numbers dims, std::string contents)
      : device(device), type(type), dims(dims), bytes(std::move(contents)) {
    for (size_t axis = dims.size(); axis-- > 0;) minor_to_major.push_back(axis);
  }

  // The byte strides of a dense array whose axes are in this order, fastest first.
  Numbers Strides(const int64_t* order) const {
    Numbers strides(dims.size());
    int64_t stride = kWidths[type];
    for (size_t i = 0; i < dims.size(); ++i) {
      strides[order[i]] = stride;
      stride *= dims[order[i]];
    }
    return strides;
  }

  // Calls copy(offset in `bytes`, offset in an array of these strides, length) to cover them all.
  template <typename Copy>
  void Pair(const Numbers& strides, Copy copy) const {
    if (strides == Strides(minor_to_major.data())) return copy(0, 0, bytes.size());
    const size_t width = kWidths[type];
    for (size_t element = 0; element * width < bytes.size(); ++element) {
      int64_t offset = 0, rest = element;
      for (int64_t axis : minor_to_major) {
        offset += rest % dims[axis] * strides[axis];
        rest /= dims[axis];
      }
      copy(element * width, offset, width);
    }
  }

  Device* device;
  int type;
  Numbers dims, minor_to_major;
  std::string bytes;
  // The script has made it, and no program has read it yet.
  bool is_new = false;
};
