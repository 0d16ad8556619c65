#include "broker/services/modules.hpp"

#include <utility>

#include "ipc/image.hpp"

namespace ctxbroker::broker {
namespace {

std::string symbol_name(Bytes name) {
  if (ipc::as_text(name).find('\0') != std::string_view::npos) {
    throw Failure(Code::kNotFound, "no symbol is named '", ipc::printable(ipc::as_text(name)), "'");
  }
  return std::string(ipc::as_text(name));
}

}  // namespace

void ModuleService::serve(const ipc::ImagePart& command, Bytes part) {
  if (command.offset == 0) image_.clear();
  if (command.offset != image_.size() || image_.size() + part.size() > ipc::kMaxImageBytes) {
    throw Failure(Code::kProtocol, "a part of a code image is out of place");
  }
  ipc::append(image_, part);
}

ipc::Done ModuleService::serve(const ipc::ModuleLoad& command) {
  std::vector<std::byte> image = std::exchange(image_, {});
  modules_.check_new(command.module);
  image.resize(ipc::measure_image(image.data(), image.size()).size);
  image.emplace_back();
  auto loaded = std::make_shared<Loaded>();
  loaded->code = context_.shared.driver.load(Bytes(image).first(image.size() - 1));
  Loaded* const view = loaded.get();
  modules_.add(command.module, {view, context_.shared.janitor.adopt(std::move(loaded))});
  return {};
}

void ModuleService::serve(const ipc::ModuleUnload& command) {
  context_.scheduler.retire(modules_.at(command.module).lease);
  const Module module = modules_.remove(command.module);
  for (const ipc::Id function : module.functions) functions_.remove(function);
  for (const Address variable : module.variables) memory_.remove_variable(variable);
}

WithTail<ipc::FunctionLimits> ModuleService::serve(const ipc::FunctionGet& command, Bytes name) {
  Module& module = modules_.at(command.module);
  functions_.check_new(command.function);
  DriverFunction& code =
      *module.loaded->functions.emplace_back(module.loaded->code->function(symbol_name(name)));
  functions_.add(command.function, {&code, ipc::packed_size(code.parameters)});
  module.functions.push_back(command.function);

  WithTail<ipc::FunctionLimits> reply{code.limits};
  ipc::append(reply.tail, std::as_bytes(std::span(code.parameters)));
  return reply;
}

ipc::Placement ModuleService::serve(const ipc::GlobalGet& command, Bytes name) {
  Module& module = modules_.at(command.module);
  const ipc::Placement variable = module.loaded->code->global(symbol_name(name));
  memory_.add_variable(variable);
  module.variables.insert(variable.address);
  return variable;
}

}  // namespace ctxbroker::broker
