from hf_gpt1_lstm.cli.main import main

main()
