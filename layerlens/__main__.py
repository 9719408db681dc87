from layerlens.cli import main

main()
