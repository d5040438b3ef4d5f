// The part of PJRT's binary interface, version 0.90, that torch_xla uses in SPMD mode.
//
// PJRT's header comes with neither torch_xla nor jaxlib, so its layouts are described here. PJRT
// only ever appends to a table or a record, and a record below ends at the last field that we use.
#pragma once

#include <cstddef>
#include <cstdint>

// PJRT passes pointers to these and never looks inside. objects.h defines them.
struct Buffer;
struct Device;
struct Error;
struct Event;
struct Program;

// Where each function is in the table that the plugin exports.
enum Slot {
  kFreeError = 0, kErrorText = 1, kErrorCode = 2,
  kStartPlugin = 3, kPluginAttributes = 4,
  kFreeEvent = 5, kHasHappened = 6, kEventError = 7, kAwaitEvent = 8, kWhenHappened = 9,
  kOpenClient = 10, kCloseClient = 11, kPlatform = 12, kOwnProcess = 13, kPlatformVersion = 14,
  kAllDevices = 15, kOwnDevices = 16, kDeviceById = 17, kOwnDeviceByIndex = 18, kOwnMemories = 19,
  kCompile = 20, kUpload = 22,
  kDeviceId = 23, kDeviceProcess = 24, kDeviceAttributes = 25, kDeviceKind = 26,
  kDeviceDebugText = 27, kDeviceText = 28, kDeviceDescription = 29, kIsOwnDevice = 30,
  kDeviceIndex = 31, kDeviceMemories = 32, kDeviceMemory = 33,
  kMemoryId = 35, kMemoryKind = 36, kMemoryDebugText = 37, kMemoryText = 38, kMemoryDevices = 39,
  kMemoryKindId = 97,
  kFreeProgramView = 40, kProgramName = 41, kReplicas = 42, kPartitions = 43, kOutputs = 44,
  kOptimizedCode = 48, kFreeProgram = 50, kProgramView = 51, kProgramDevices = 52, kExecute = 55,
  kFreeBuffer = 58, kElementType = 59, kShape = 60, kUnpaddedShape = 61, kDynamicAxes = 62,
  kLayout = 63, kBufferBytes = 64, kBufferDevice = 65, kBufferMemory = 66, kDropContents = 67,
  kIsDropped = 68, kDownload = 70, kIsOnCpu = 71, kBufferReady = 72, kCopyBuffer = 92,
  kSlots = 128,
};

enum ErrorCode : int { kInvalid = 3, kUnimplemented = 12, kInternal = 13 };

// Bytes in an element of each type, by the type's number. channel.py has the same list.
constexpr size_t kWidths[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2, 8, 16, 1, 1, 1, 1, 1};

// Every record begins with this.
struct Head {
  size_t bytes;
  void* extensions;
};

template <typename Item>
struct Span {
  const Item* items;
  size_t count;
};
using Text = Span<char>;

struct Table {
  Head head, version_head;
  int major, minor;
  Error* (*functions[kSlots])(void* record);
};

// Most functions take one of these three records.
template <typename Answer>
struct Fact {
  Head head;
  Answer answer;
};

template <typename Subject>
struct Order {
  Head head;
  Subject* subject;
};

template <typename Subject, typename Answer>
struct Question {
  Head head;
  Subject* subject;
  Answer answer;
};

struct Attribute {
  enum Kind : int { kNumber = 1, kNumbers = 2 };
  Head head;
  Text name;
  Kind kind;
  union {
    int64_t number;
    const int64_t* numbers;
  };
  size_t count;
};

// The one list whose length comes first.
struct DeviceAttributes {
  size_t count;
  const Attribute* items;
};

struct Layout {
  Head head, inner_head;
  Span<int64_t> fastest_first;
  const void* tiles[3];
  int is_by_strides;
};

struct Code {
  Head head;
  char* bytes;
  size_t size;
  Text format;
};

struct Callback {
  void (*function)(Error*, void*);
  void* argument;
};

struct Lookup {
  int key;
  Device* found;
};

struct Copying {
  Device* to;
  Buffer* copy;
};

struct Opening {
  Head head;
  Span<Attribute> options;
  void* store_callbacks[4];
  void* client;
};

struct Uploading {
  Head head;
  void* client;
  const char* source;
  int type;
  Span<int64_t> shape, strides;
  int lifetime;
  Device *device, *memory;
  Layout* layout;
  Event* done;
  Buffer* buffer;
};

struct Downloading {
  Head head;
  Buffer* buffer;
  Layout* layout;
  char* target;
  size_t size;
  Event* done;
};

struct Compiling {
  Head head;
  void* client;
  const Code* code;
  Text options;
  Program* program;
};

// The lists are by device, and then by argument or output.
struct Executing {
  Head head;
  Program* program;
  void* options;
  Buffer* const* const* arguments;
  size_t devices, arguments_each;
  Buffer** const* outputs;
  Event** done;
};
