"""Networks that predict a label from a row: DCNv2, DLRM and DeepFM."""
