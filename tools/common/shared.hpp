// Memory through which forked workers report. It takes no file descriptor, however many they are.
#pragma once

#include <sys/mman.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>

namespace ctxbroker::tools {

/// Value-initialized objects that this process shares with the children that it forks later.
/// Move-only. Read what a child wrote once it has exited, or has published it through an atomic.
template <class T>
class Shared {
  static_assert(std::is_trivially_destructible_v<T>, "T must own no private memory");

 public:
  explicit Shared(std::size_t count = 1) : items_(nullptr, Unmap{count}) {
    void* memory =
        mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
      throw std::system_error(errno, std::generic_category(), "cannot map shared memory");
    }
    items_.reset(static_cast<T*>(memory));
    std::uninitialized_value_construct_n(items_.get(), count);
  }

  [[nodiscard]] std::span<T> span() const { return {items_.get(), items_.get_deleter().count}; }
  T& operator[](std::size_t index) const { return span()[index]; }
  T& operator*() const { return *items_; }
  T* operator->() const { return items_.get(); }

 private:
  struct Unmap {
    std::size_t count;
    void operator()(T* items) const { munmap(items, count * sizeof(T)); }
  };
  std::unique_ptr<T, Unmap> items_;
};

/// A string that can live in Shared memory. It keeps the first 1,000 bytes.
class SharedText {
 public:
  void assign(std::string_view text) { size_ = text.copy(bytes_.data(), bytes_.size()); }
  [[nodiscard]] std::string str() const { return {bytes_.data(), size_}; }

 private:
  std::array<char, 1000> bytes_{};
  std::size_t size_ = 0;
};

}  // namespace ctxbroker::tools
