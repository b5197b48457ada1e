oomless_embed(${CMAKE_SOURCE_DIR}/data/gpus.json)
