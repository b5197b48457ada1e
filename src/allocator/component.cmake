# Even a developer's build reads and replays traces of a million events.
oomless_sources(hot_sources src/allocator src/analysis)
list(FILTER hot_sources EXCLUDE REGEX "/causes/")
set_source_files_properties(${hot_sources} src/trace/process_builder.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Dev>:-O1>)
