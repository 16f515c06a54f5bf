// The plainest loop that ONNX Runtime's C++ API allows, as a library, so that it can take turns with ours.
#include <onnxruntime_cxx_api.h>

#include <chrono>
#include <vector>

struct Loop {
  Ort::Session session;
  Ort::Value input{nullptr}, output{nullptr};
  std::string input_name, output_name;
};

extern "C" Loop* open_loop(const char* model, float* values, const int64_t* shape, size_t rank, size_t count) {
  static Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  auto* loop = new Loop{Ort::Session(environment, model, options)};
  auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  loop->input = Ort::Value::CreateTensor<float>(memory, values, count, shape, rank);
  loop->input_name = loop->session.GetInputNames()[0];
  loop->output_name = loop->session.GetOutputNames()[0];
  return loop;
}

// The first call allocates the output, and the others write into it.
extern "C" double call_ms(Loop* loop) {
  const char *input = loop->input_name.c_str(), *output = loop->output_name.c_str();
  auto start = std::chrono::steady_clock::now();
  loop->session.Run(Ort::RunOptions{nullptr}, &input, &loop->input, 1, &output, &loop->output, 1);
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

extern "C" void close_loop(Loop* loop) { delete loop; }
