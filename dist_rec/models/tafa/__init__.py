"""TAFA (Zhou, Cheng, Pérez and Volkovs, RecSys 2020). Equation numbers are the paper's."""
