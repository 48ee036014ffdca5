"""The ops: each has its checks, its formulas and its public function in one file."""
