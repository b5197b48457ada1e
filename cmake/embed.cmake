# oomless_embed(FILE): `#include "embedded/<file name>.inc"` gives the file's text as a string literal.
function(oomless_embed file)
  get_filename_component(name ${file} NAME)
  file(READ ${file} text)
  set(OOMLESS_EMBEDDED_TEXT "${text}")
  file(CONFIGURE OUTPUT ${CMAKE_BINARY_DIR}/generated/embedded/${name}.inc
       CONTENT "R\"oomless_embed(@OOMLESS_EMBEDDED_TEXT@)oomless_embed\"" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endfunction()
