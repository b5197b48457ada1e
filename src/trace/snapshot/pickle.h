// Reads a pickle as plain data. Nothing in it is ever imported or called.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/input.h"

namespace oomless::trace {

bool looks_like_pickle(std::string_view first_bytes);

class Pickle {
 public:
  enum class Type : std::uint8_t { none, small_integer, integer, real, text, list, dictionary };

  // Four bytes, as a snapshot has tens of millions. Equal texts are equal values.
  class Value {
   public:
    Value() = default;
    Value(Type type, std::size_t index) : bits_(static_cast<std::uint32_t>(index << 3 | static_cast<unsigned>(type))) {}
    [[nodiscard]] Type type() const { return static_cast<Type>(bits_ & 7); }
    [[nodiscard]] std::uint32_t index() const { return bits_ >> 3; }
    [[nodiscard]] std::uint32_t bits() const { return bits_; }
    bool operator==(const Value&) const = default;

   private:
    std::uint32_t bits_ = 0;
  };

  // Throws UserError for a file that is truncated, damaged, past the limits, or holds more than data.
  explicit Pickle(Input& input);

  [[nodiscard]] Value root() const { return root_; }
  [[nodiscard]] std::size_t file_size() const { return file_size_; }

  // A value of another type reads as 0, "" or empty. Tuples and sets are lists; booleans are integers.
  [[nodiscard]] std::int64_t integer(Value value) const;
  [[nodiscard]] std::string_view text(Value value) const;
  // A dictionary's keys and values alternate. Lists with equal items usually share their storage.
  [[nodiscard]] std::span<const Value> items(Value value) const {
    if (value.type() < Type::list) return {};
    const Container container = containers_[value.index()];
    if (container.size == kGrown) return grown_[container.begin];
    return {items_.data() + container.begin, container.size};
  }
  // The value for a text, to compare with or to look up. It equals nothing in the file if the text is not there.
  [[nodiscard]] Value word(std::string_view text) const;
  [[nodiscard]] Value get(Value dictionary, Value key) const;
  [[nodiscard]] Value get(Value dictionary, std::string_view key) const { return get(dictionary, word(key)); }

 private:
  class Machine;
  // Filled at once, it lies in items_; filled in several goes, in grown_.
  struct Container {
    std::uint32_t begin = 0, size = 0;
  };
  static constexpr std::uint32_t kGrown = UINT32_MAX;

  // Grows with realloc, which moves large arrays without copying or touching them.
  template <typename T>
  class Array {
   public:
    Array() = default;
    Array(const Array&) = delete;
    ~Array() { std::free(data_); }
    T& operator[](std::size_t at) const { return data_[at]; }
    [[nodiscard]] T* data() const { return data_; }
    [[nodiscard]] std::size_t size() const { return size_; }
    void shrink(std::size_t size) { size_ = size; }
    void push_back(T item) { *extend(1) = item; }
    T* extend(std::size_t count) {
      if (size_ + count > capacity_) grow(size_ + count);
      size_ += count;
      return data_ + size_ - count;
    }

   private:
    [[gnu::noinline]] void grow(std::size_t size) {
      void* moved = std::realloc(static_cast<void*>(data_), 2 * size * sizeof(T));
      if (!moved) throw std::bad_alloc();
      data_ = static_cast<T*>(moved);
      capacity_ = 2 * size;
    }
    T* data_ = nullptr;
    std::size_t size_ = 0, capacity_ = 0;
  };

  Value root_;
  std::size_t file_size_ = 0;
  Array<std::int64_t> integers_;
  Array<Container> containers_;
  Array<Value> items_;
  std::vector<std::vector<Value>> grown_;
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, Value> text_values_;
};

}  // namespace oomless::trace
