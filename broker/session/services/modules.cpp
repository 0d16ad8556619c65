#include "broker/session/services/modules.hpp"

namespace ctxbroker::broker {
namespace {

using JitReply = ModuleService::JitReply;

std::string symbol_name(Bytes name) {
  if (ipc::as_text(name).find('\0') != std::string_view::npos) {
    throw Failure(Code::kNotFound, "no symbol is named '", ipc::printable(ipc::as_text(name)), "'");
  }
  return std::string(ipc::as_text(name));
}

/// Runs `compile(JitLog&, const DrainTerms&)` in the background, and gives its result to `keep` on
/// the session's thread. Replies with the logs whether or not it fails.
template <class Compile, class Keep>
Later<JitReply> with_logs(Compile compile, Keep keep) {
  struct Outcome {
    std::optional<std::invoke_result_t<Compile&, JitLog&, const DrainTerms&>> result;
    JitLog log;
    Code code = Code::kOk;
    std::string message;
  };
  const auto outcome = std::make_shared<Outcome>();
  auto work = [outcome, compile = std::move(compile)](const DrainTerms& terms) mutable {
    try {
      outcome->result = compile(outcome->log, terms);
    } catch (const Failure& failure) {
      if (ipc::is_device_fault(failure.code()) || failure.code() == Code::kProtocol) throw;
      outcome->code = failure.code();
      outcome->message = failure.what();
    }
  };
  return {std::move(work), [outcome, keep] {
            if (outcome->result) keep(std::move(*outcome->result));
            const JitLog& log = outcome->log;
            JitReply reply{{outcome->code, static_cast<std::uint32_t>(log.info.size()),
                            static_cast<std::uint32_t>(log.error.size())}};
            ipc::append(reply.tail, ipc::text_bytes(log.info + log.error + outcome->message));
            return reply;
          }};
}

}  // namespace

Later<JitReply> ModuleService::serve(const ipc::ModuleLoadKnown& command) {
  CodeCache::Use entry = context_.worker.code.find(command.key);
  if (!entry) return {nullptr, [] { return JitReply{{Code::kNotFound}}; }};
  Later<JitReply> later = load(command.module, command.loading, [entry](JitLog&) { return entry; });
  // This is most loads of a second worker, and a thread would cost more than they do.
  if (entry->shared && entry->shared->has_variables_loaded() &&
      command.loading != ipc::Loading::kAllKernels)
    std::exchange(later.work, nullptr)({});
  return later;
}

Later<JitReply> ModuleService::serve(const ipc::ModuleLoad& command, Bytes options) {
  return load(command.module, command.loading,
              [&cache = context_.worker.code, blob = blobs_.take_blob(),
               list = ipc::take_many<ipc::JitOption>(options)](JitLog& log) {
                return cache.add(blob, list, log);
              });
}

Later<JitReply> ModuleService::load(ipc::Id module, ipc::Loading loading,
                                    std::function<CodeCache::Use(JitLog&)> get_entry) {
  modules_.check_new(module);
  return with_logs(
      [&cache = context_.worker.code, loading, get_entry = std::move(get_entry)](
          JitLog& log, const DrainTerms& terms) {
        std::shared_ptr<LoadedImage> image = cache.copy_for_session(get_entry(log), log);
        if (loading == ipc::Loading::kVariables) image->load_variables(terms);
        if (loading == ipc::Loading::kAllKernels) image->load_all_kernels(terms);
        return image;
      },
      [this, module](std::shared_ptr<LoadedImage> image) {
        note_output_kernel(image);
        modules_.add(module, {std::make_shared<Loaded>(Loaded{std::move(image)})});
      });
}

void ModuleService::serve(const ipc::ModuleUnload& command) {
  context_.sequencer.retire(modules_.at(command.module).code);
  const Module module = modules_.remove(command.module);
  for (const ipc::Id function : module.functions) functions_.remove(function);
  for (const Address variable : module.variables) memory_.remove_variable(variable);
}

ipc::Done ModuleService::serve(const ipc::ModuleList& command) {
  std::vector<std::byte> names;
  for (const std::string& name : image_of(command.module)->module().function_names()) {
    ipc::append(names, ipc::text_bytes({name.c_str(), name.size() + 1}));
  }
  blobs_.set_blob(std::move(names));
  return {};
}

Later<ipc::Placement> ModuleService::serve(const ipc::GlobalGet& command, Bytes name) {
  const std::shared_ptr<LoadedImage> image = image_of(command.module);
  Later<ipc::Placement> later{nullptr, [=, this, symbol = symbol_name(name)] {
                                std::set<Address>& variables =
                                    modules_.at(command.module).variables;
                                const ipc::Placement variable = image->module().global(symbol);
                                if (variable.size > 0 && variables.insert(variable.address).second)
                                  memory_.add_variable(variable);
                                return variable;
                              }};
  if (!image->has_variables_loaded())
    later.work = [image](const DrainTerms& terms) { image->load_variables(terms); };
  return later;
}

ipc::Done ModuleService::serve(const ipc::FunctionFind& command, Bytes name) {
  image_of(command.module)->module().find_function(symbol_name(name));
  return {};
}

Later<WithTail<ipc::FunctionAttributes>> ModuleService::serve(const ipc::FunctionGet& command,
                                                              Bytes name) {
  const std::shared_ptr<LoadedImage> image = image_of(command.module);
  const std::string symbol = symbol_name(name);
  functions_.check_new(command.function);
  const auto add = [=, this] {
    Module& module = modules_.at(command.module);
    DriverFunction& code =
        *(module.code->functions[{command.function, {}}] = image->kernel(symbol)->copy());
    functions_.add(command.function, {&code, ipc::packed_size(code.parameters),
                                      context_.client.kernels.keep_name(symbol), module.code});
    module.functions.push_back(command.function);
    note_output_kernel(image);

    WithTail<ipc::FunctionAttributes> reply{code.attributes};
    ipc::append(reply.tail, std::as_bytes(std::span(code.parameters)));
    return reply;
  };
  if (image->kernel(symbol) != nullptr) return {nullptr, add};
  return {[image, symbol](const DrainTerms& terms) { image->load_kernel(symbol, terms); }, add};
}

ipc::FunctionAttributes ModuleService::serve(const ipc::FunctionSet& command) {
  Function& function = functions_.at(command.function);
  auto& known = function.module->functions;
  std::pair key(command.function, function.settings);
  key.second[command.attribute] = command.value;
  if (!known.contains(key)) {
    if (known.size() >= ipc::kMaxObjects) {
      throw Failure(Code::kLimit, "the kernels of a module may have ", ipc::kMaxObjects,
                    " different settings");
    }
    std::unique_ptr<DriverFunction> changed = function.code->copy();
    changed->set(command.attribute, command.value);
    known[key] = std::move(changed);
  }
  function.code = known[key].get();
  function.settings = std::move(key.second);
  return function.code->attributes;
}

Later<ipc::Done> ModuleService::serve(const ipc::LaunchCheck& command) {
  const auto check = [this, command] {
    functions_.at(command.function).code->check_launch(command.shape, false);
    return ipc::Done{};
  };
  const Function& function = functions_.at(command.function);
  ContextGrowth& growth = context_.worker.growth;
  // This kernel may spin for a peer's that prints or asserts, and the context cannot grow then.
  std::shared_ptr<LoadedImage> with_output;
  if (context_.client.has_shared && !tried_output_) with_output = image_with_output_.lock();
  tried_output_ = tried_output_ || with_output;
  if (with_output && growth.ready_for(*with_output->kernel_with_output())) with_output.reset();
  if (!with_output && growth.ready_for(*function.code)) return {nullptr, check};
  return {[&growth, with_output, shape = command.shape, image = function.module->image,
           code = std::shared_ptr(function.code->copy())](const DrainTerms& terms) {
            growth.prepare_for(*code, shape, terms);
            if (with_output) growth.try_prepare_for(*with_output->kernel_with_output(), terms);
          },
          check};
}

Later<JitReply> ModuleService::serve(const ipc::LinkCreate& command, Bytes options) {
  linkers_.check_new(command.link);
  return with_logs(
      [&driver = context_.worker.driver, list = ipc::take_many<ipc::JitOption>(options)](
          JitLog&, const DrainTerms&) { return driver.create_linker(list); },
      [this, command](std::unique_ptr<DriverLinker> linker) {
        linkers_.add(command.link, std::move(linker));
      });
}

Later<JitReply> ModuleService::serve(const ipc::LinkAdd& command, Bytes tail) {
  const std::string name(ipc::as_text(ipc::take_bytes(tail, command.name_bytes)));
  return with_logs(
      [=, linker = linkers_.at(command.link), input = blobs_.take_blob(),
       options = ipc::take_many<ipc::JitOption>(tail)](JitLog& log, const DrainTerms&) mutable {
        linker->add(command.input_type, std::move(input), name, options, log);
        return ipc::Done{};
      },
      [](ipc::Done) {});
}

Later<JitReply> ModuleService::serve(const ipc::LinkComplete& command) {
  return with_logs([linker = linkers_.at(command.link)](
                       JitLog& log, const DrainTerms&) { return linker->complete(log); },
                   [this](std::vector<std::byte> cubin) { blobs_.set_blob(std::move(cubin)); });
}

}  // namespace ctxbroker::broker
