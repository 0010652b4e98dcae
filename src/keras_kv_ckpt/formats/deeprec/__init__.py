"""DeepRec's `EmbeddingVariable` and `HashTable`, both of which live in a tensor bundle."""
