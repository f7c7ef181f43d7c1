// Run an AOTInductor package with no Python. Linking tunedops_stub is all that the ops need.
//
//   run_package model.pt2 inputs.pt outputs.pt
//
// inputs.pt is a tuple or list of tensors from `torch.save`, and `torch.load` reads outputs.pt.

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

namespace {

std::vector<at::Tensor> read_tensors(const char* path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot read ", path);
  const c10::IValue saved = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  TORCH_CHECK(saved.isTuple() || saved.isList(), path, " must hold a tuple or a list, but holds a ", saved.tagKind());
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& item : saved.isTuple() ? saved.toTupleRef().elements().asArrayRef() : saved.toListRef()) {
    TORCH_CHECK(item.isTensor(), path, " must hold only tensors, but holds a ", item.tagKind());
    tensors.push_back(item.toTensor());
  }
  return tensors;
}

void write_tensors(const char* path, const std::vector<at::Tensor>& tensors) {
  const std::vector<c10::IValue> items(tensors.begin(), tensors.end());
  const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(items));
  std::ofstream file(path, std::ios::binary);
  TORCH_CHECK(file.write(bytes.data(), std::ssize(bytes)).flush(), "cannot write ", path);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: run_package MODEL.pt2 INPUTS.pt OUTPUTS.pt\n";
    return 2;
  }
  try {
    const c10::InferenceMode inference;
    const auto inputs = read_tensors(argv[2]);
    torch::inductor::AOTIModelPackageLoader model(argv[1]);
    write_tensors(argv[3], model.run(inputs));
    return 0;
  } catch (const c10::Error& error) {
    std::cerr << "run_package: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "run_package: " << error.what() << '\n';
  }
  return 1;
}
