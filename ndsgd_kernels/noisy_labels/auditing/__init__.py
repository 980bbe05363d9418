"""`audit`: wrong labels, duplicates and outliers from one exact neighbour graph."""
