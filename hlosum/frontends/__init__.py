"""What is particular to each framework. A file is imported only once its framework has been."""
