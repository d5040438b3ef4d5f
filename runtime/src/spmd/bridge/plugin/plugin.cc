// A PJRT plugin that keeps buffers in this process and has the sidecar run programs on them.
#include <malloc.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "channel.h"
#include "objects.h"
#include "profiler.h"

namespace {

enum Request { kCompileRequest, kExecuteRequest };

// Never destroyed, since torch_xla frees buffers and programs until the process is gone.
struct Client {
  Channel sidecar;
  int log;  // The sidecar's standard error.
  pid_t owner = getpid();
  int process = 0;
  std::vector<Device*> devices, own_devices;
  std::mutex one_request_at_a_time, freeing;
  // Programs that the sidecar is told to drop with the next request.
  Numbers freed;
}* client;

Table table;

std::string WhyTheSidecarEnded() {
  std::string tail(4000, '\0');
  off_t from = std::max<off_t>(0, lseek(client->log, 0, SEEK_END) - off_t(tail.size()));
  tail.resize(std::max<ssize_t>(0, pread(client->log, tail.data(), tail.size(), from)));
  if (tail.find("distributed service detected") != tail.npos) {
    return "another host has ended (remote process exited)";  // Words that the supervisor knows.
  }
  // Python takes only whole UTF-8.
  std::replace_if(tail.begin(), tail.end(), [](unsigned char c) { return c > 127; }, '?');
  return "the process that computes for this host has ended, perhaps for lack of memory\n" + tail;
}

// Puts `handler` in the table. Every lambda has a type of its own, and so gets its own `kept`.
template <typename Record, typename Handler>
void Define(Slot slot, Handler handler) {
  static Handler kept = handler;
  table.functions[slot] = [](void* record) -> Error* {
    try {
      return kept(*static_cast<Record*>(record));
    } catch (Channel::Closed) {
      return new Error{kInternal, WhyTheSidecarEnded()};
    } catch (const std::exception& error) {
      return new Error{kInternal, error.what()};
    }
  };
}

// For a function that cannot fail, and that answers with this expression of its subject, `it`.
#define ANSWER(slot, Subject, Answer, ...)                        \
  Define<Question<Subject, Answer>>(slot, [](auto& q) -> Error* { \
    [[maybe_unused]] Subject* it = q.subject;                     \
    q.answer = __VA_ARGS__;                                       \
    return nullptr;                                               \
  })

template <typename Subject>
void DefineFree(Slot slot) {
  Define<Order<Subject>>(slot, [](auto& order) -> Error* {
    delete order.subject;
    return nullptr;
  });
}

Text TextOf(std::string_view text) { return {text.data(), text.size()}; }

template <typename Item>
Span<Item> SpanOf(const std::vector<Item>& items) {
  return {items.data(), items.size()};
}

// What these two are given must outlive the result.
Attribute Named(std::string_view name, int64_t number) {
  return {{sizeof(Attribute)}, TextOf(name), Attribute::kNumber, {number}, 1};
}

Attribute Named(std::string_view name, const Numbers& numbers) {
  Attribute attribute{{sizeof(Attribute)}, TextOf(name), Attribute::kNumbers, {}, numbers.size()};
  attribute.numbers = numbers.data();
  return attribute;
}

// A reply begins with the sidecar's complaint, which is empty if all went well.
Error* Reply() {
  client->sidecar.Send();
  std::string complaint = client->sidecar.TakeBytes();
  return complaint.empty() ? nullptr : new Error{kInternal, complaint};
}

void Begin(Request request) {
  if (getpid() != client->owner) {
    throw std::runtime_error("a forked process, such as a loader's worker, cannot use XLA devices");
  }
  std::lock_guard lock(client->freeing);
  client->sidecar.Put(request);
  client->sidecar.PutList(std::exchange(client->freed, {}));
}

Device* TakeDevice(Channel& sidecar) {
  auto* device = new Device;
  device->id = sidecar.Take();
  device->process = sidecar.Take();
  device->kind = sidecar.TakeBytes();
  device->coords = sidecar.TakeList();
  device->attributes = {Named("coords", device->coords)};
  for (int64_t left = sidecar.Take(); left > 0; --left) {
    const std::string& name = device->attribute_names.emplace_back(sidecar.TakeBytes());
    device->attributes.push_back(Named(name, sidecar.Take()));
  }
  return device;
}

Error* Open(Opening& call) {
  const char* given = getenv("SPMD_BRIDGE_FDS");
  int socket, log;
  if (!given || sscanf(given, "%d %d", &socket, &log) != 2) {
    return new Error{kInvalid, "only spmd.bridge can start this plugin"};
  }
  // Large buffers come and go on many threads, each of which would keep what it has freed.
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
  call.client = client = new Client{Channel(socket), log};
  if (Error* error = Reply()) return error;
  client->process = client->sidecar.Take();
  for (int64_t left = client->sidecar.Take(); left > 0; --left) {
    Device* device = client->devices.emplace_back(TakeDevice(client->sidecar));
    if (device->process == client->process) {
      device->index = client->own_devices.size();
      client->own_devices.push_back(device);
    }
  }
  return nullptr;
}

Error* Upload(Uploading& call) {
  if (call.type < 1 || call.type >= int(std::size(kWidths))) {
    return new Error{kUnimplemented, "local hosts have no elements of fewer than 8 bits"};
  }
  Numbers dims(call.shape.items, call.shape.items + call.shape.count);
  size_t size = kWidths[call.type];
  for (int64_t side : dims) size *= side;
  auto* buffer = new Buffer(call.memory ? call.memory : call.device, call.type, dims,
                            std::string(size, '\0'));
  Numbers strides(call.strides.items, call.strides.items + call.strides.count);
  if (strides.empty()) strides = buffer->Strides(buffer->minor_to_major.data());
  buffer->Pair(strides, [&](size_t ours, int64_t theirs, size_t length) {
    memcpy(&buffer->bytes[ours], call.source + theirs, length);
  });
  buffer->is_new = true;
  call.buffer = buffer;
  call.done = new Event;
  return nullptr;
}

Error* Download(Downloading& call) {
  const Buffer& buffer = *call.buffer;
  if (call.target == nullptr) {  // The caller only asks how much room it needs.
    call.size = buffer.bytes.size();
    return nullptr;
  }
  auto* order = call.layout ? call.layout->fastest_first.items : buffer.minor_to_major.data();
  buffer.Pair(buffer.Strides(order), [&](size_t ours, int64_t theirs, size_t length) {
    memcpy(call.target + theirs, &buffer.bytes[ours], length);
  });
  call.done = new Event;
  return nullptr;
}

Error* Compile(Compiling& call) {
  std::lock_guard lock(client->one_request_at_a_time);
  Channel& sidecar = client->sidecar;
  Begin(kCompileRequest);
  sidecar.PutBytes({call.code->bytes, call.code->size});
  sidecar.PutBytes({call.options.items, call.options.count});
  if (Error* error = Reply()) return error;
  // A braced list is evaluated from left to right.
  call.program = new Program{sidecar.Take(), sidecar.Take(), sidecar.TakeBytes()};
  return nullptr;
}

Error* Execute(Executing& call) {
  if (call.devices != client->own_devices.size()) {
    return new Error{kUnimplemented, "local hosts run only SPMD programs, on all their devices"};
  }
  std::lock_guard lock(client->one_request_at_a_time);
  Channel& sidecar = client->sidecar;
  Begin(kExecuteRequest);
  sidecar.Put(call.program->number);
  sidecar.Put(call.arguments_each);
  for (size_t argument = 0; argument < call.arguments_each; ++argument) {
    sidecar.Put(std::exchange(call.arguments[0][argument]->is_new, false));
    for (size_t device = 0; device < call.devices; ++device) {
      const Buffer& buffer = *call.arguments[device][argument];
      sidecar.Put(buffer.type);
      sidecar.PutList(buffer.dims);
      sidecar.PutBytes(buffer.bytes);
    }
  }
  if (Error* error = Reply()) return error;
  for (int64_t output = 0; output < call.program->outputs; ++output) {
    for (size_t device = 0; device < call.devices; ++device) {
      call.outputs[device][output] = new Buffer{client->own_devices[device], int(sidecar.Take()),
                                                sidecar.TakeList(), sidecar.TakeBytes()};
    }
  }
  if (call.done) std::generate_n(call.done, call.devices, [] { return new Event; });
  return nullptr;
}

// torch_xla reads the shardings of a program's outputs from this. It first asks for the size.
Error* GiveOptimizedCode(Question<Program, Code*>& call) {
  const std::string& code = call.subject->optimized_code;
  call.answer->format = TextOf("hlo_with_config");
  call.answer->size = code.size();
  if (call.answer->bytes) code.copy(call.answer->bytes, code.size());
  return nullptr;
}

// For the functions above, each of which needs a type of its own too.
#define SERVE(slot, Record, function) \
  Define<Record>(slot, [](auto& call) { return function(call); })

void DefineBasics() {
  for (auto& function : table.functions) {
    function = [](void*) { return new Error{kUnimplemented, "local hosts lack this PJRT call"}; };
  }
  for (Slot slot : {kStartPlugin, kEventError, kAwaitEvent, kCloseClient, kFreeProgramView,
                    kDropContents}) {
    table.functions[slot] = [](void*) -> Error* { return nullptr; };
  }
  Define<Fact<Span<Attribute>>>(kPluginAttributes, [](auto& fact) -> Error* {
    // torch_xla writes its programs in this version of StableHLO, which every supported JAX reads.
    static const Numbers stablehlo = {1, 10, 0};
    static const std::vector<Attribute> attributes = {
        Named("xla_version", 2), Named("stablehlo_current_version", stablehlo)};
    fact.answer = SpanOf(attributes);
    return nullptr;
  });

  DefineFree<Error>(kFreeError);
  ANSWER(kErrorText, Error, Text, TextOf(it->text));
  ANSWER(kErrorCode, Error, ErrorCode, it->code);

  DefineFree<Event>(kFreeEvent);
  ANSWER(kHasHappened, Event, bool, true);
  Define<Question<Event, Callback>>(kWhenHappened, [](auto& call) -> Error* {
    call.answer.function(nullptr, call.answer.argument);
    return nullptr;
  });
}

Device* WithId(int id) {
  for (Device* device : client->devices) {
    if (device->id == id) return device;
  }
  throw std::out_of_range("no device has the id " + std::to_string(id));
}

void DefineClient() {
  SERVE(kOpenClient, Opening, Open);
  ANSWER(kPlatform, Client, Text, TextOf("tpu"));
  ANSWER(kPlatformVersion, Client, Text, TextOf("bridge"));
  ANSWER(kOwnProcess, Client, int, it->process);
  ANSWER(kAllDevices, Client, Span<Device*>, SpanOf(it->devices));
  ANSWER(kOwnDevices, Client, Span<Device*>, SpanOf(it->own_devices));
  ANSWER(kOwnMemories, Client, Span<Device*>, SpanOf(it->own_devices));
  ANSWER(kDeviceById, Client, Lookup, {q.answer.key, WithId(q.answer.key)});
  ANSWER(kOwnDeviceByIndex, Client, Lookup, {q.answer.key, it->own_devices.at(q.answer.key)});
}

void DefineDevices() {
  ANSWER(kDeviceDescription, Device, Device*, it);
  ANSWER(kDeviceId, Device, int, it->id);
  ANSWER(kDeviceProcess, Device, int, it->process);
  ANSWER(kDeviceAttributes, Device, DeviceAttributes,
         {it->attributes.size(), it->attributes.data()});
  ANSWER(kDeviceKind, Device, Text, TextOf(it->kind));
  ANSWER(kIsOwnDevice, Device, bool, it->index >= 0);
  ANSWER(kDeviceIndex, Device, int, it->index);
  ANSWER(kDeviceMemory, Device, Device*, it);
  ANSWER(kDeviceMemories, Device, Span<Device*>, {&it->self, it->index >= 0 ? 1u : 0u});

  ANSWER(kMemoryId, Device, int, it->id);
  ANSWER(kMemoryKind, Device, Text, TextOf("device"));
  ANSWER(kMemoryKindId, Device, int, 1);
  ANSWER(kMemoryDevices, Device, Span<Device*>, {&it->self, 1});
  for (Slot slot : {kDeviceDebugText, kDeviceText, kMemoryDebugText, kMemoryText}) {
    ANSWER(slot, Device, Text, TextOf("a local stand-in"));
  }
}

void DefineBuffers() {
  SERVE(kUpload, Uploading, Upload);
  SERVE(kDownload, Downloading, Download);
  DefineFree<Buffer>(kFreeBuffer);
  ANSWER(kIsDropped, Buffer, bool, false);
  ANSWER(kIsOnCpu, Buffer, bool, false);
  ANSWER(kBufferReady, Buffer, Event*, new Event);
  ANSWER(kBufferDevice, Buffer, Device*, it->device);
  ANSWER(kBufferMemory, Buffer, Device*, it->device);
  ANSWER(kElementType, Buffer, int, it->type);
  ANSWER(kShape, Buffer, Span<int64_t>, SpanOf(it->dims));
  ANSWER(kUnpaddedShape, Buffer, Span<int64_t>, SpanOf(it->dims));
  ANSWER(kDynamicAxes, Buffer, Span<size_t>, {});
  ANSWER(kBufferBytes, Buffer, size_t, it->bytes.size());
  ANSWER(kLayout, Buffer, Layout, {{}, {}, SpanOf(it->minor_to_major)});
  ANSWER(kCopyBuffer, Buffer, Copying,
         {q.answer.to, new Buffer(q.answer.to, it->type, it->dims, it->bytes)});
}

void DefinePrograms() {
  using CodeQuestion = Question<Program, Code*>;
  SERVE(kCompile, Compiling, Compile);
  SERVE(kExecute, Executing, Execute);
  SERVE(kOptimizedCode, CodeQuestion, GiveOptimizedCode);
  Define<Order<Program>>(kFreeProgram, [](auto& order) -> Error* {
    std::lock_guard lock(client->freeing);
    client->freed.push_back(order.subject->number);
    delete order.subject;
    return nullptr;
  });
  ANSWER(kProgramView, Program, Program*, it);
  ANSWER(kProgramDevices, Program, Span<Device*>, SpanOf(client->own_devices));
  ANSWER(kProgramName, Program, Text, TextOf("a local program"));
  ANSWER(kReplicas, Program, size_t, 1);
  ANSWER(kPartitions, Program, size_t, client->devices.size());
  ANSWER(kOutputs, Program, size_t, it->outputs);
}

}  // namespace

extern "C" const Table* GetPjrtApi() {
  table = {{sizeof table, &profiler::extension}, {sizeof(Head) + 2 * sizeof(int)}, 0, 90};
  DefineBasics();
  DefineClient();
  DefineDevices();
  DefineBuffers();
  DefinePrograms();
  return &table;
}
