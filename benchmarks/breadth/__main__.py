from benchmarks.breadth.runner import main

if __name__ == "__main__":
    main()
