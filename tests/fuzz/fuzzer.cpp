// libFuzzer's entry point. $OOMLESS_FUZZ_READER chooses the reader; scripts/fuzz runs each.
#include <cstdint>
#include <cstdlib>

#include "base/files.h"
#include "targets.h"

namespace {

const char* reader = "";

}  // namespace

// The last argument is the corpus folder, or a file to run again.
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  if (const char* chosen = std::getenv("OOMLESS_FUZZ_READER")) reader = chosen;
  const std::filesystem::path corpus = (*arguments)[*count - 1];
  if (is_directory(corpus)) oomless::write_file(corpus / "seed", oomless::fuzz::seed(reader));
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  oomless::fuzz::read(reader, std::string(reinterpret_cast<const char*>(data), size));
  return 0;
}
