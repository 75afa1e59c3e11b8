add_subdirectory(sim_nic)
