"""From speech tokens to audio: the flow and the vocoder."""
