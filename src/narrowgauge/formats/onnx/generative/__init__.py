"""The files of a generative model: their matrices, their fusions, and their integer forms."""
