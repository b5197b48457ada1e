option(OOMLESS_FUZZ "Build the fuzzer, with ASan and UBSan (needs Clang)" OFF)
if(OOMLESS_FUZZ)
  # Only what the readers reach, as sanitized code is slow to compile.
  oomless_sources(fuzzed_sources src/base src/trace src/allocator src/analysis src/oomlog src/report)
  list(FILTER fuzzed_sources EXCLUDE REGEX "/(sweep|card|(fit|verify|sweep|diff)_report)\\.cpp$")
  add_executable(oomless_fuzzer ${CMAKE_CURRENT_LIST_DIR}/fuzzer.cpp ${fuzzed_sources} src/plan/plan.cpp
                                src/plan/contract.cpp)
  set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  target_compile_options(oomless_fuzzer PRIVATE ${sanitizers} -gline-tables-only -D_GLIBCXX_ASSERTIONS)
  target_link_options(oomless_fuzzer PRIVATE ${sanitizers})
  target_compile_definitions(oomless_fuzzer PRIVATE $<TARGET_PROPERTY:oomless_core,COMPILE_DEFINITIONS>)
  target_link_libraries(oomless_fuzzer PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
endif()
