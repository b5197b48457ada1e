oomless_embed(oomless_core ${CMAKE_CURRENT_LIST_DIR}/html/report.css)
oomless_embed(oomless_core ${CMAKE_CURRENT_LIST_DIR}/html/report.js)
