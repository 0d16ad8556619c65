#include "broker/session/services/modules.hpp"

#include "ipc/nvidia/image.hpp"

namespace ctxbroker::broker {
namespace {

std::string symbol_name(Bytes name) {
  if (ipc::as_text(name).find('\0') != std::string_view::npos) {
    throw Failure(Code::kNotFound, "no symbol is named '", ipc::printable(ipc::as_text(name)), "'");
  }
  return std::string(ipc::as_text(name));
}

/// Only fatbins come several at a time.
std::vector<std::vector<std::byte>> split_images(Bytes blob) {
  std::vector<std::vector<std::byte>> images;
  for (bool more = true; more;) {
    const ipc::ImageExtent extent = ipc::measure_image(blob.data(), blob.size());
    std::vector<std::byte>& image = images.emplace_back(extent.size + 1);
    std::ranges::copy(ipc::take_bytes(blob, extent.size), image.begin());
    more = extent.kind == ipc::ImageKind::kFatbin && !blob.empty();
  }
  return images;
}

/// Runs `compile(JitLog&)`, and replies with its logs whether or not it fails.
template <class Compile>
WithTail<ipc::JitResult> with_logs(const Compile& compile) {
  WithTail<ipc::JitResult> reply{};
  JitLog log;
  std::string message;
  try {
    compile(log);
  } catch (const Failure& failure) {
    if (ipc::is_device_fault(failure.code()) || failure.code() == Code::kProtocol) throw;
    reply.head.code = failure.code();
    message = failure.what();
  }
  reply.head.info_bytes = static_cast<std::uint32_t>(log.info.size());
  reply.head.error_bytes = static_cast<std::uint32_t>(log.error.size());
  ipc::append(reply.tail, ipc::text_bytes(log.info + log.error + message));
  return reply;
}

}  // namespace

WithTail<ipc::JitResult> ModuleService::serve(const ipc::ModuleLoad& command, Bytes options) {
  return with_logs([&](JitLog& log) {
    ModuleSource source{split_images(blobs_.take_blob()), ipc::take_many<ipc::JitOption>(options),
                        command.lazy != 0};
    modules_.check_new(command.module);
    auto loaded = std::make_shared<Loaded>();
    loaded->code = context_.worker.driver.load(std::move(source), log);
    Loaded* const view = loaded.get();
    modules_.add(command.module, {view, context_.worker.deferred_release.adopt(std::move(loaded))});
  });
}

void ModuleService::serve(const ipc::ModuleUnload& command) {
  context_.sequencer.retire(modules_.at(command.module).lease);
  const Module module = modules_.remove(command.module);
  for (const ipc::Id function : module.functions) functions_.remove(function);
  for (const Address variable : module.variables) memory_.remove_variable(variable);
}

ipc::Done ModuleService::serve(const ipc::ModuleList& command) {
  std::vector<std::byte> names;
  for (const std::string& name : code_of(command.module).function_names()) {
    ipc::append(names, ipc::text_bytes({name.c_str(), name.size() + 1}));
  }
  blobs_.set_blob(std::move(names));
  return {};
}

ipc::Placement ModuleService::serve(const ipc::GlobalGet& command, Bytes name) {
  const ipc::Placement variable = code_of(command.module).global(symbol_name(name));
  memory_.add_variable(variable);
  modules_.at(command.module).variables.insert(variable.address);
  return variable;
}

ipc::Done ModuleService::serve(const ipc::FunctionFind& command, Bytes name) {
  code_of(command.module).find_function(symbol_name(name));
  return {};
}

WithTail<ipc::FunctionAttributes> ModuleService::serve(const ipc::FunctionGet& command,
                                                       Bytes name) {
  Module& module = modules_.at(command.module);
  functions_.check_new(command.function);
  DriverFunction& code =
      *module.loaded->functions.emplace_back(module.loaded->code->function(symbol_name(name)));
  functions_.add(command.function,
                 {&code, ipc::packed_size(code.parameters),
                  context_.client.kernels.keep_name(symbol_name(name)), module.lease});
  module.functions.push_back(command.function);

  WithTail<ipc::FunctionAttributes> reply{code.attributes};
  ipc::append(reply.tail, std::as_bytes(std::span(code.parameters)));
  return reply;
}

ipc::FunctionAttributes ModuleService::serve(const ipc::FunctionSet& command) {
  DriverFunction& code = *function(command.function).code;
  code.version = DriverFunction::new_version();
  code.set(command.attribute, command.value);
  return code.attributes;
}

WithTail<ipc::JitResult> ModuleService::serve(const ipc::LinkCreate& command, Bytes options) {
  return with_logs([&](JitLog&) {
    linkers_.add(command.link,
                 context_.worker.driver.create_linker(ipc::take_many<ipc::JitOption>(options)));
  });
}

WithTail<ipc::JitResult> ModuleService::serve(const ipc::LinkAdd& command, Bytes tail) {
  const std::string name(ipc::as_text(ipc::take_bytes(tail, command.name_bytes)));
  return with_logs([&](JitLog& log) {
    linkers_.at(command.link)
        ->add(command.input_type, blobs_.take_blob(), name, ipc::take_many<ipc::JitOption>(tail),
              log);
  });
}

WithTail<ipc::JitResult> ModuleService::serve(const ipc::LinkComplete& command) {
  return with_logs([&](JitLog& log) { blobs_.set_blob(linkers_.at(command.link)->complete(log)); });
}

}  // namespace ctxbroker::broker
