oomless_embed(${CMAKE_SOURCE_DIR}/python/oomless/fixes/contract.json)
# fixes/<id>.cpp defines `Planning planning()` in the namespace `fixes::<id>`.
file(GLOB fix_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/fixes/*.cpp)
list(TRANSFORM fix_sources REPLACE ".*/(.*)\\.cpp" "FIX(\\1)")
list(JOIN fix_sources "\n" fix_list)
file(CONFIGURE OUTPUT ${CMAKE_BINARY_DIR}/generated/fixes.def CONTENT "@fix_list@\n" @ONLY)
