from ndsgd_kernels.train.cli import main

if __name__ == "__main__":
    main()
