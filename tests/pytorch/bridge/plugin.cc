// The part of PJRT's C API that torch_xla uses in SPMD mode. __init__.py says what it is for.
#include <algorithm>
#include <mutex>

#include "channel.h"
#include "objects.h"

namespace {

enum Request { kCompile, kExecute };

PJRT_Api api;
PJRT_Client client;
Channel* sidecar;
std::mutex one_request_at_a_time;

// Defines the function PJRT_<name> as these statements, which see its arguments as `args`.
#define ANSWER(name, ...)                                         \
  api.PJRT_##name = [](PJRT_##name##_Args* args) -> PJRT_Error* { \
    __VA_ARGS__;                                                  \
    return nullptr;                                               \
  }
#define TEXT(field, value) (args->field = (value), args->field##_size = strlen(value))
#define LIST(field, count, vector) (args->field = (vector).data(), args->count = (vector).size())

PJRT_NamedValue Attribute(const char* name, int64_t number) {
  PJRT_NamedValue value{PJRT_NamedValue_STRUCT_SIZE, nullptr, name, strlen(name)};
  value.type = PJRT_NamedValue_kInt64;
  value.int64_value = number;
  value.value_size = 1;
  return value;
}

// `numbers` must outlive the result.
PJRT_NamedValue Attribute(const char* name, const Numbers& numbers) {
  PJRT_NamedValue value = Attribute(name, 0);
  value.type = PJRT_NamedValue_kInt64List;
  value.int64_array_value = numbers.data();
  value.value_size = numbers.size();
  return value;
}

// Sends the request. A reply begins with the sidecar's traceback, which is empty if all went well.
PJRT_Error* Ask() {
  sidecar->Send();
  std::string traceback = sidecar->TakeBytes();
  return traceback.empty() ? nullptr : new PJRT_Error{PJRT_Error_Code_INTERNAL, traceback};
}

PJRT_Error* CreateClient(PJRT_Client_Create_Args* args) {
  sidecar = new Channel;
  client.process = sidecar->Take();
  for (int64_t left = sidecar->Take(); left > 0; --left) {
    auto* device = new PJRT_Device{{}, -1, nullptr};
    device->memory = new PJRT_Memory{device};
    PJRT_DeviceDescription& about = device->description;
    about.id = sidecar->Take();
    about.process = sidecar->Take();
    about.kind = sidecar->TakeBytes();
    about.coords = sidecar->TakeList();
    about.attributes = {Attribute("coords", about.coords)};
    for (int64_t named = sidecar->Take(); named > 0; --named) {
      const char* name = strdup(sidecar->TakeBytes().c_str());
      about.attributes.push_back(Attribute(name, sidecar->Take()));
    }
    client.devices.push_back(device);
    if (about.process == client.process) {
      device->local_index = client.local_devices.size();
      client.local_devices.push_back(device);
      client.local_memories.push_back(device->memory);
    }
  }
  args->client = &client;
  return nullptr;
}

PJRT_Error* Upload(PJRT_Client_BufferFromHostBuffer_Args* args) {
  PJRT_Device* device = args->memory ? args->memory->device : args->device;
  auto* buffer = new PJRT_Buffer(device, args->type, {args->dims, args->dims + args->num_dims});
  Numbers strides(args->byte_strides, args->byte_strides + args->num_byte_strides);
  if (strides.empty()) strides = buffer->Strides(buffer->minor_to_major.data());
  buffer->Pair(strides, [&](size_t ours, int64_t theirs, size_t length) {
    memcpy(&buffer->bytes[ours], static_cast<const char*>(args->data) + theirs, length);
  });
  args->buffer = buffer;
  args->done_with_host_buffer = new PJRT_Event;
  return nullptr;
}

PJRT_Error* Download(PJRT_Buffer_ToHostBuffer_Args* args) {
  const PJRT_Buffer& buffer = *args->src;
  if (args->dst == nullptr) {  // The caller only asks how much room it needs.
    args->dst_size = buffer.bytes.size();
    return nullptr;
  }
  const int64_t* order =
      args->host_layout ? args->host_layout->tiled.minor_to_major : buffer.minor_to_major.data();
  buffer.Pair(buffer.Strides(order), [&](size_t ours, int64_t theirs, size_t length) {
    memcpy(static_cast<char*>(args->dst) + theirs, &buffer.bytes[ours], length);
  });
  args->event = new PJRT_Event;
  return nullptr;
}

PJRT_Error* Compile(PJRT_Client_Compile_Args* args) {
  std::lock_guard lock(one_request_at_a_time);
  sidecar->Put(kCompile);
  sidecar->PutBytes({args->program->code, args->program->code_size});
  sidecar->PutBytes({args->compile_options, args->compile_options_size});
  if (PJRT_Error* error = Ask()) return error;
  // A braced list is evaluated from left to right.
  args->executable =
      new PJRT_LoadedExecutable{{sidecar->Take(), sidecar->Take(), sidecar->TakeBytes()}};
  return nullptr;
}

PJRT_Error* Execute(PJRT_LoadedExecutable_Execute_Args* args) {
  std::lock_guard lock(one_request_at_a_time);
  const PJRT_Executable& executable = args->executable->executable;
  sidecar->Put(kExecute);
  sidecar->Put(executable.number);
  sidecar->Put(args->num_args);
  for (size_t argument = 0; argument < args->num_args; ++argument) {
    for (size_t device = 0; device < args->num_devices; ++device) {
      const PJRT_Buffer& buffer = *args->argument_lists[device][argument];
      sidecar->Put(buffer.type);
      sidecar->PutList(buffer.dims);
      sidecar->PutBytes(buffer.bytes);
    }
  }
  if (PJRT_Error* error = Ask()) return error;
  for (int64_t output = 0; output < executable.outputs; ++output) {
    for (size_t device = 0; device < args->num_devices; ++device) {
      auto type = static_cast<PJRT_Buffer_Type>(sidecar->Take());
      auto* buffer = new PJRT_Buffer(client.local_devices[device], type, sidecar->TakeList());
      buffer->bytes = sidecar->TakeBytes();
      args->output_lists[device][output] = buffer;
    }
  }
  if (args->device_complete_events) {
    std::generate_n(args->device_complete_events, args->num_devices, [] { return new PJRT_Event; });
  }
  return nullptr;
}

// torch_xla reads the shardings of a program's outputs from this.
PJRT_Error* OptimizedProgram(PJRT_Executable_OptimizedProgram_Args* call) {
  const std::string& code = call->executable->optimized_program;
  PJRT_Program* args = call->program;
  TEXT(format, "hlo_with_config");
  args->code_size = code.size();
  if (args->code) code.copy(args->code, code.size());
  return nullptr;
}

// After its version, PJRT_Api is nothing but functions, each of one pointer.
void RefuseEverything() {
  using Function = PJRT_Error* (*)(void*);
  Function refuse = [](void*) {
    return new PJRT_Error{PJRT_Error_Code_UNIMPLEMENTED, "the bridge lacks this PJRT call"};
  };
  std::fill(reinterpret_cast<Function*>(&api.PJRT_Error_Destroy),
            reinterpret_cast<Function*>(&api + 1), refuse);
}

void DefineBasics() {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) { delete args->error; };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    TEXT(message, args->error->message.c_str());
  };
  ANSWER(Error_GetCode, args->code = args->error->code);

  // torch_xla writes its programs in this version of StableHLO, which every supported JAX reads.
  static const Numbers stablehlo = {1, 10, 0};
  static const std::vector<PJRT_NamedValue> attributes = {
      Attribute("xla_version", 2), Attribute("stablehlo_current_version", stablehlo)};
  ANSWER(Plugin_Initialize);
  ANSWER(Plugin_Attributes, LIST(attributes, num_attributes, attributes));

  ANSWER(Event_Await);
  ANSWER(Event_Destroy, delete args->event);
  ANSWER(Event_Error);
  ANSWER(Event_IsReady, args->is_ready = true);
  ANSWER(Event_OnReady, args->callback(nullptr, args->user_arg));
}

void DefineClient() {
  api.PJRT_Client_Create = CreateClient;
  ANSWER(Client_Destroy);
  ANSWER(Client_PlatformName, TEXT(platform_name, "tpu"));
  ANSWER(Client_PlatformVersion, TEXT(platform_version, "bridge"));
  ANSWER(Client_ProcessIndex, args->process_index = client.process);
  ANSWER(Client_Devices, LIST(devices, num_devices, client.devices));
  ANSWER(Client_AddressableDevices,
         LIST(addressable_devices, num_addressable_devices, client.local_devices));
  ANSWER(Client_AddressableMemories,
         LIST(addressable_memories, num_addressable_memories, client.local_memories));
  ANSWER(Client_LookupAddressableDevice,
         args->addressable_device = client.local_devices.at(args->local_hardware_id));
  ANSWER(Client_LookupDevice, for (PJRT_Device* device : client.devices) {
    if (device->description.id == args->id) args->device = device;
  });
}

void DefineDevices() {
  ANSWER(DeviceDescription_Id, args->id = args->device_description->id);
  ANSWER(DeviceDescription_ProcessIndex, args->process_index = args->device_description->process);
  ANSWER(DeviceDescription_Attributes,
         LIST(attributes, num_attributes, args->device_description->attributes));
  ANSWER(DeviceDescription_Kind, TEXT(device_kind, args->device_description->kind.c_str()));
  ANSWER(DeviceDescription_DebugString, TEXT(debug_string, "bridge device"));
  ANSWER(DeviceDescription_ToString, TEXT(to_string, "bridge device"));

  ANSWER(Device_GetDescription, args->device_description = &args->device->description);
  ANSWER(Device_IsAddressable, args->is_addressable = args->device->local_index >= 0);
  ANSWER(Device_LocalHardwareId, args->local_hardware_id = args->device->local_index);
  ANSWER(Device_DefaultMemory, args->memory = args->device->memory);
  ANSWER(Device_AddressableMemories, args->memories = &args->device->memory,
         args->num_memories = args->device->local_index >= 0 ? 1 : 0);

  ANSWER(Memory_Id, args->id = args->memory->device->description.id);
  ANSWER(Memory_Kind, TEXT(kind, "device"));
  ANSWER(Memory_Kind_Id, args->kind_id = 1);
  ANSWER(Memory_DebugString, TEXT(debug_string, "bridge memory"));
  ANSWER(Memory_ToString, TEXT(to_string, "bridge memory"));
  ANSWER(Memory_AddressableByDevices, args->devices = &args->memory->device, args->num_devices = 1);
}

void DefineBuffers() {
  api.PJRT_Client_BufferFromHostBuffer = Upload;
  api.PJRT_Buffer_ToHostBuffer = Download;
  ANSWER(Buffer_Destroy, delete args->buffer);
  ANSWER(Buffer_Delete);
  ANSWER(Buffer_IsDeleted, args->is_deleted = false);
  ANSWER(Buffer_IsOnCpu, args->is_on_cpu = false);
  ANSWER(Buffer_ReadyEvent, args->event = new PJRT_Event);
  ANSWER(Buffer_Device, args->device = args->buffer->device);
  ANSWER(Buffer_Memory, args->memory = args->buffer->device->memory);
  ANSWER(Buffer_ElementType, args->type = args->buffer->type);
  ANSWER(Buffer_Dimensions, LIST(dims, num_dims, args->buffer->dims));
  ANSWER(Buffer_UnpaddedDimensions, LIST(unpadded_dims, num_dims, args->buffer->dims));
  ANSWER(Buffer_DynamicDimensionIndices, args->num_dynamic_dims = 0);
  ANSWER(Buffer_OnDeviceSizeInBytes, args->on_device_size_in_bytes = args->buffer->bytes.size());
  ANSWER(Buffer_GetMemoryLayout, {
    args->layout = {};
    args->layout.type = PJRT_Buffer_MemoryLayout_Type_Tiled;
    LIST(layout.tiled.minor_to_major, layout.tiled.minor_to_major_size,
         args->buffer->minor_to_major);
  });
  ANSWER(Buffer_CopyToMemory, {
    args->dst_buffer = new PJRT_Buffer(*args->buffer);
    args->dst_buffer->device = args->dst_memory->device;
  });
}

// Executables are never freed. A test compiles a few dozen.
void DefinePrograms() {
  api.PJRT_Client_Compile = Compile;
  api.PJRT_LoadedExecutable_Execute = Execute;
  api.PJRT_Executable_OptimizedProgram = OptimizedProgram;
  ANSWER(LoadedExecutable_Destroy);
  ANSWER(LoadedExecutable_GetExecutable, args->executable = &args->loaded_executable->executable);
  ANSWER(LoadedExecutable_AddressableDevices,
         LIST(addressable_devices, num_addressable_devices, client.local_devices));
  ANSWER(Executable_Destroy);
  ANSWER(Executable_Name, TEXT(executable_name, "bridge program"));
  ANSWER(Executable_NumReplicas, args->num_replicas = 1);
  ANSWER(Executable_NumPartitions, args->num_partitions = client.devices.size());
  ANSWER(Executable_NumOutputs, args->num_outputs = args->executable->outputs);
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {
  api.struct_size = PJRT_Api_STRUCT_SIZE;
  api.pjrt_api_version = {PJRT_Api_Version_STRUCT_SIZE, nullptr, PJRT_API_MAJOR, PJRT_API_MINOR};
  RefuseEverything();
  DefineBasics();
  DefineClient();
  DefineDevices();
  DefineBuffers();
  DefinePrograms();
  return &api;
}
