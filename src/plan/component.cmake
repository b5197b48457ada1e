# The search's inner loops are too slow to test without optimisation.
set_source_files_properties(src/plan/memory_model.cpp src/plan/profile.cpp src/plan/search.cpp
                            PROPERTIES COMPILE_OPTIONS -O2)
