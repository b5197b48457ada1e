oomless_embed(${CMAKE_CURRENT_LIST_DIR}/html/report.css)
oomless_embed(${CMAKE_CURRENT_LIST_DIR}/html/report.js)
