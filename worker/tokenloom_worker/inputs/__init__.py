"""The input registry: for each modality of a family, how a request becomes what the decoder takes."""
