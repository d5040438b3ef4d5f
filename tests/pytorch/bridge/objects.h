// What PJRT's opaque handles are in this plugin.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "pjrt_c_api.h"

using Numbers = std::vector<int64_t>;

struct PJRT_Error {
  PJRT_Error_Code code;
  std::string message;
};

// Every call finishes before it returns, so an event has always happened.
struct PJRT_Event {};

struct PJRT_DeviceDescription {
  int id, process;
  std::string kind;
  Numbers coords;
  std::vector<PJRT_NamedValue> attributes;
};

struct PJRT_Memory {
  PJRT_Device* device;
};

struct PJRT_Device {
  PJRT_DeviceDescription description;
  int local_index;  // -1 on another host.
  PJRT_Memory* memory;
};

struct PJRT_Client {
  int process;
  std::vector<PJRT_Device*> devices, local_devices;
  std::vector<PJRT_Memory*> local_memories;
};

struct PJRT_Executable {
  int64_t number, outputs;
  std::string optimized_program;
};

struct PJRT_LoadedExecutable {
  PJRT_Executable executable;
};

// `bytes` are in row-major order.
struct PJRT_Buffer {
  PJRT_Buffer(PJRT_Device* device, PJRT_Buffer_Type type, Numbers dims)
      : device(device), type(type), dims(dims) {
    size_t size = Width();
    for (size_t axis = dims.size(); axis-- > 0;) {
      minor_to_major.push_back(axis);
      size *= dims[axis];
    }
    bytes.resize(size);
  }

  size_t Width() const {
    switch (type) {
      case PJRT_Buffer_Type_PRED:
      case PJRT_Buffer_Type_S8:
      case PJRT_Buffer_Type_U8:
        return 1;
      case PJRT_Buffer_Type_S16:
      case PJRT_Buffer_Type_U16:
      case PJRT_Buffer_Type_F16:
      case PJRT_Buffer_Type_BF16:
        return 2;
      case PJRT_Buffer_Type_S32:
      case PJRT_Buffer_Type_U32:
      case PJRT_Buffer_Type_F32:
        return 4;
      case PJRT_Buffer_Type_S64:
      case PJRT_Buffer_Type_U64:
      case PJRT_Buffer_Type_F64:
        return 8;
      default:
        abort();
    }
  }

  // The byte strides of a dense array whose axes are in this order, fastest first.
  Numbers Strides(const int64_t* order) const {
    Numbers strides(dims.size());
    int64_t stride = Width();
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
    const size_t width = Width();
    for (size_t element = 0; element * width < bytes.size(); ++element) {
      int64_t offset = 0, rest = element;
      for (int64_t axis : minor_to_major) {
        offset += rest % dims[axis] * strides[axis];
        rest /= dims[axis];
      }
      copy(element * width, offset, width);
    }
  }

  PJRT_Device* device;
  PJRT_Buffer_Type type;
  Numbers dims, minor_to_major;
  std::string bytes;
};
