from stanchion.worker.service import main

main()
