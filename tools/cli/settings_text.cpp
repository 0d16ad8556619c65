#include "tools/cli/settings_text.hpp"

#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string_view>

namespace ctxbroker::cli {

std::string as_shell(const std::vector<Variable>& variables) {
  std::string text;
  for (const auto& [name, value] : variables) {
    text += "export " + name + "='";
    for (const char c : value) text += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
    text += "'\n";
  }
  return text;
}

std::string as_systemd(const std::vector<Variable>& variables) {
  constexpr std::string_view kEscaped = R"("\`$)";
  std::string text;
  for (const auto& [name, value] : variables) {
    text += name + "=\"";
    for (const char c : value) {
      if (kEscaped.find(c) != std::string_view::npos) text += '\\';
      text += c;
    }
    text += "\"\n";
  }
  return text;
}

std::string as_json(const std::vector<Variable>& variables) {
  nlohmann::ordered_json object;
  for (const auto& [name, value] : variables) object[name] = value;
  try {
    return object.dump(2) + '\n';
  } catch (const nlohmann::json::type_error&) {
    throw std::runtime_error("JSON cannot hold a path that is not UTF-8; leave out --json");
  }
}

}  // namespace ctxbroker::cli
