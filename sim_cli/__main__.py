from sim_cli import main

main(prog_name="remote-sim")
