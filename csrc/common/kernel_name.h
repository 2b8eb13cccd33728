// Names a kernel to keel::receipt::has, from parts that are known at compile time.
#pragma once

#include <string_view>

namespace torchkeel {

// The catalogue's name for a family's kernel on one path, such as "attention_decode_sm80".
class KernelName {
 public:
  constexpr KernelName(std::string_view family, std::string_view path) {
    for (const std::string_view part : {family, std::string_view("_"), path}) {
      for (const char letter : part) text_[size_++] = letter;
    }
  }

  constexpr operator std::string_view() const { return {text_, size_}; }

 private:
  char text_[48] = {};
  size_t size_ = 0;
};

}  // namespace torchkeel
