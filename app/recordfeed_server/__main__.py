from recordfeed_server.cli import main

main()
