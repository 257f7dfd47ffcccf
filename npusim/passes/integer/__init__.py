"""Networks that compute on integer codes, with a scale and a zero point for each tensor."""
