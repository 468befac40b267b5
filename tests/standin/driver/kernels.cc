// Launching kernels. The first launch has ptx2c turn the kernel into a library, kept in the cache.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <mutex>

#include "standin.h"

using namespace standin;

namespace {

using Arguments = std::vector<char>;

template <typename T>
T argument(const Arguments& arguments, size_t index) {
  T value;
  memcpy(&value, &arguments[index * kArgumentSlot], sizeof value);
  return value;
}

// XLA steers conditional nodes with kernels that call into the driver, so they are done by hand.
// A condition's handle is the address of its value.

void set_while_condition(const Arguments& arguments) {
  *argument<unsigned*>(arguments, 0) = *argument<char*>(arguments, 1);
}

// The first eight arguments are the handles of a batch of branches.
void set_case_condition(const Arguments& arguments) {
  bool index_is_bool = argument<char>(arguments, 9);
  int index = index_is_bool ? *argument<char*>(arguments, 8) : *argument<int*>(arguments, 8);
  int chosen = index - argument<int>(arguments, 10);
  int branches = argument<int>(arguments, 11);
  bool last_is_default = argument<char>(arguments, 12);
  if (last_is_default && (chosen < 0 || chosen >= branches)) chosen = branches - 1;
  for (int i = 0; i < branches; i++) *argument<unsigned*>(arguments, i) = i == chosen;
}

void write_atomically(const std::string& path, const std::string& text) {
  std::string partial = path + "." + std::to_string(getpid());
  if (FILE* file = fopen(partial.c_str(), "w")) {
    fputs(text.c_str(), file);
    if (fclose(file) == 0) rename(partial.c_str(), path.c_str());
  }
}

void run_and_wait(std::vector<std::string> command) {
  std::vector<char*> words;
  for (auto& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  pid_t child;
  if (posix_spawn(&child, words[0], nullptr, nullptr, words.data(), environ) != 0) return;
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
}

CUresult translate(CUfunction function) {
  const char* build = getenv("_STANDIN_BUILD");
  const char* python = getenv("_STANDIN_PYTHON");
  if (!build || !python) return refuse("the stand-in's environment is gone");
  const std::string& ptx = function->module->ptx;
  std::string stem =
      build + format("/kernels/%016zx", std::hash<std::string>()(ptx + function->name));
  std::string library = stem + ".so";
  if (access(library.c_str(), R_OK) != 0) {
    write_atomically(stem + ".ptx", ptx);
    run_and_wait({python, "-IS", build + std::string("/ptx2c"), stem + ".ptx", function->name});
  }
  void* handle = dlopen(library.c_str(), RTLD_NOW);
  if (!handle) return refuse("cannot translate " + function->name + " in " + stem + ".ptx");
  function->launch = reinterpret_cast<CUfunc_st::Launch>(dlsym(handle, "launch"));
  return CUDA_SUCCESS;
}

CUresult run_translated(CUfunction function, const Dimensions& dimensions,
                        const Arguments& arguments) {
  static std::mutex one_at_a_time;  // a translated kernel keeps its state in static variables
  std::lock_guard lock(one_at_a_time);
  if (!function->launch) {
    if (CUresult status = translate(function)) return status;
  }
  std::vector<void*> globals;
  for (const auto& global : function->module->globals) globals.push_back(global.address);
  function->launch(dimensions.data(), arguments.data(), globals.data());
  return CUDA_SUCCESS;
}

CUresult run_kernel(CUfunction function, const Dimensions& dimensions, const Arguments& arguments) {
  count("kernel_launches", function->name);
  if (setting("STANDIN_NO_EXEC", 0) || function->name == "noop") return CUDA_SUCCESS;
  if (!function->module) return refuse("a kernel that is built into the plugin has no PTX to run");
  if (function->name == "set_while_condition") {
    set_while_condition(arguments);
  } else if (function->name == "set_case_condition") {
    set_case_condition(arguments);
  } else {
    return run_translated(function, dimensions, arguments);
  }
  return CUDA_SUCCESS;
}

std::string describe(CUfunction function, const Dimensions& size, const Arguments& arguments) {
  constexpr size_t kShownArguments = 12;
  std::string text = format("kernel %s mod=%d grid=%u block=%u args", function->name.c_str(),
                            function->module ? function->module->id : -1,
                            size[0] * size[1] * size[2], size[3] * size[4] * size[5]);
  for (size_t i = 0; i < function->parameter_sizes.size() && i < kShownArguments; i++) {
    text += format(" %zx", argument<size_t>(arguments, i));
  }
  return text;
}

}  // namespace

const std::vector<size_t>* standin::control_kernel_parameters(const std::string& name) {
  static const std::vector<size_t> none, of_while{8, 8},
      of_case{8, 8, 8, 8, 8, 8, 8, 8, 8, 1, 4, 4, 1};
  if (name == "noop") return &none;
  if (name == "set_while_condition") return &of_while;
  if (name == "set_case_condition") return &of_case;
  return nullptr;
}

Operation standin::kernel_operation(CUfunction function, Dimensions dimensions, void** values) {
  const auto& sizes = function->parameter_sizes;
  Arguments arguments(sizes.size() * kArgumentSlot);
  for (size_t i = 0; i < sizes.size(); i++)
    memcpy(&arguments[i * kArgumentSlot], values[i], sizes[i]);
  return {CU_GRAPH_NODE_TYPE_KERNEL, describe(function, dimensions, arguments),
          [=] { return run_kernel(function, dimensions, arguments); }};
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void** arguments, void**) {
  Dimensions dimensions{grid_x, grid_y, grid_z, block_x, block_y, block_z};
  return enqueue(stream, kernel_operation(function, dimensions, arguments));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  Dimensions dimensions{config->gridDimX,  config->gridDimY,  config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ};
  Operation operation = kernel_operation(function, dimensions, arguments);
  for (unsigned i = 0; i < config->numAttrs; i++) {
    const CUlaunchAttribute& attribute = config->attrs[i];
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
        attribute.value.programmaticStreamSerializationAllowed) {
      operation.description += " (PDL)";
    }
  }
  return enqueue(config->hStream, operation);
}
