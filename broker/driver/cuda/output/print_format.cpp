#include "broker/driver/cuda/output/print_format.hpp"

#include <cstdio>

#include "kernels/output_records.hpp"

namespace ctxbroker::broker::cuda {
namespace {

using kernels::FormatPart;

/// Gives zeros past the end.
class Reader {
 public:
  explicit Reader(ipc::Bytes record) : rest_(ipc::as_text(record)) {}

  template <class T>
  T take() {
    T value{};
    rest_.remove_prefix(rest_.copy(reinterpret_cast<char*>(&value), sizeof value));
    return value;
  }

  std::string_view take_string() {
    if (take<char>() == 0) return "(null)";
    const std::string_view text = rest_.substr(0, rest_.find('\0'));
    rest_.remove_prefix(std::min(text.size() + 1, rest_.size()));
    return text;
  }

 private:
  std::string_view rest_;
};

/// What stands between a % and its letter. No character of a user's format reaches snprintf.
class Conversion {
 public:
  void add_modifier(char c) {
    int& number = precision_ < 0 ? width_ : precision_;
    if (c == 'h') {
      ++shorts_;
    } else if (c == '.') {
      precision_ = 0;
    } else if (c > '0' || (c == '0' && (width_ > 0 || precision_ >= 0))) {
      number =
          static_cast<int>(std::min<std::int64_t>(std::int64_t{number} * 10 + c - '0', kLargest));
    } else {
      add_flag(c);
    }
  }

  void add_long() { long_ = true; }

  void add_star(std::int32_t value) {
    value = std::clamp(value, -kLargest, kLargest);
    if (precision_ >= 0) {
      precision_ = std::max(value, -1);
      return;
    }
    if (value < 0) add_flag('-');
    width_ = std::abs(value);
  }

  void write(char letter, Reader& reader, std::string& text) const {
    if (letter == 's') {
      write_padded(reader.take_string().substr(0, static_cast<std::size_t>(precision_)), text);
    } else if (letter == 'c') {
      write_padded(std::string(1, static_cast<char>(reader.take<std::int32_t>())), text);
    } else if (letter == 'p') {
      write_number("p", reader.take<void*>(), text);
    } else if (kernels::format_part(letter) == FormatPart::kEightBytes) {
      write_number({letter}, reader.take<double>(), text);
    } else if (long_) {
      write_number({'l', 'l', letter}, reader.take<long long>(), text);
    } else {
      write_number(std::string(std::min<std::size_t>(shorts_, 2), 'h') + letter,
                   reader.take<std::int32_t>(), text);
    }
  }

 private:
  static constexpr int kLargest = 1 << 30;

  void add_flag(char flag) {
    if (flags_.find(flag) == std::string::npos) flags_ += flag;
  }

  void write_padded(std::string_view value, std::string& text) const {
    const auto width = static_cast<std::size_t>(std::min(width_, kMaxPrintWidth));
    const std::string padding(width - std::min(width, value.size()), ' ');
    const bool left = flags_.find('-') != std::string::npos;
    text.append(left ? "" : padding).append(value).append(left ? padding : "");
  }

  template <class T>
  void write_number(const std::string& type, T value, std::string& text) const {
    // The largest double has 309 digits before its point.
    std::array<char, kMaxPrintWidth + 512> buffer;
    const int size = std::snprintf(
        buffer.data(), buffer.size(), ("%" + flags_ + "*.*" + type).c_str(),
        std::min(width_, kMaxPrintWidth), std::min(precision_, kMaxPrintWidth), value);
    if (size > 0) text += buffer.data();
  }

  std::string flags_;
  int width_ = 0;
  int precision_ = -1;
  std::size_t shorts_ = 0;
  bool long_ = false;
};

/// Reads what follows a %. Returns false at the end of the format.
bool convert(Reader& reader, std::string& text) {
  Conversion conversion;
  for (std::string spelling = "%";;) {
    const char c = reader.take<char>();
    if (c != '\0') spelling += c;
    switch (kernels::format_part(c)) {
      case FormatPart::kModifier:
        conversion.add_modifier(c);
        break;
      case FormatPart::kLong:
        conversion.add_long();
        break;
      case FormatPart::kStar:
        conversion.add_star(reader.take<std::int32_t>());
        break;
      case FormatPart::kOther:
        text += c == '%' ? "%" : spelling;
        return c != '\0';
      default:
        conversion.write(c, reader, text);
        return true;
    }
  }
}

}  // namespace

void format_print(ipc::Bytes record, std::string& text, std::size_t limit) {
  Reader reader(record);
  while (text.size() < limit) {
    const char c = reader.take<char>();
    if (c == '\0' || (c == '%' && !convert(reader, text))) return;
    if (c != '%') text += c;
  }
}

}  // namespace ctxbroker::broker::cuda
