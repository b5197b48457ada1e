oomless_embed(oomless_core ${CMAKE_SOURCE_DIR}/data/gpus.json)
