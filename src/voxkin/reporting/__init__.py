"""Plots and HTML reports of evaluation results."""
