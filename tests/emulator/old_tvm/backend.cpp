// The CUDA backend of TVM 0.19, which the tests' wheel was built without. That wheel still holds the
// source of the backend's runtime, and exports its code generator, though with no header.
#include <runtime/cuda/cuda_device_api.cc>
#include <runtime/cuda/cuda_module.cc>

namespace tvm {
struct IRModule : runtime::ObjectRef {};
struct GlobalVar : runtime::ObjectRef {};
namespace tir {
struct PrimFunc : runtime::ObjectRef {};
}
namespace codegen {
using namespace runtime;
struct CodeGenC {
  void DeclareFunction(const GlobalVar &, const tir::PrimFunc &);
  void AddFunction(const GlobalVar &, const tir::PrimFunc &);
  alignas(64) char fields[1 << 16];
};
struct CodeGenCUDA : CodeGenC {
  CodeGenCUDA();
  void Init(bool);
  std::string Finish();
};
std::unordered_map<std::string, FunctionInfo> ExtractFuncInfo(const IRModule &);

TVM_REGISTER_GLOBAL("target.build.cuda").set_body_typed([](ObjectRef module, ObjectRef target) {
  const auto global = [](const char *name) { return *Registry::Get(name); };
  const Map<ObjectRef, ObjectRef> functions = global("node.NodeGetAttr")(module, "functions");
  const auto generator = std::make_unique<CodeGenCUDA>();
  generator->Init(false);
  for (auto [name, function] : functions) generator->DeclareFunction({name}, {function});
  for (auto [name, function] : functions) generator->AddFunction({name}, {function});
  const std::string source = generator->Finish();
  global("target.TargetEnterScope")(target);
  const std::string code = global("tvm_callback_cuda_compile")(source, target);
  global("target.TargetExitScope")(target);
  return CUDAModuleCreate(code, "cubin", ExtractFuncInfo({module}), source);
});
}  // namespace codegen
}  // namespace tvm
