"""Embeddings and reranking. A library runs these models: llama.cpp, or sentence-transformers."""
